import sys

from tinsmith.allocators import restart_without_thread_cache
from tinsmith.cli import main

_TRAINING_COMMANDS = {"finetune", "demo", "doctor", "bench"}


def run() -> int:
    """For a process that is the command and nothing else."""
    if _TRAINING_COMMANDS.intersection(sys.argv[1:2]):
        restart_without_thread_cache()
    return main()


if __name__ == "__main__":
    sys.exit(run())
