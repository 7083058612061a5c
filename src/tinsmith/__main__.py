import runpy
import sys
import traceback
from pathlib import Path

from tinsmith.allocators import restart_without_thread_cache
from tinsmith.cli import main

_TRAINING_COMMANDS = {"finetune", "demo", "doctor", "bench"}


def run() -> int:
    if _TRAINING_COMMANDS.intersection(sys.argv[1:2]) and _is_the_whole_program():
        restart_without_thread_cache()
    return main()


def _is_the_whole_program() -> bool:
    """A restart would run a calling script twice, and end a notebook, a debugger or a program read from stdin."""
    callers = {frame.filename for frame in traceback.extract_stack()} - {
        __file__,
        runpy.run_module.__code__.co_filename,
    }
    return all(Path(each).name == "tinsmith" for each in callers)


if __name__ == "__main__":
    sys.exit(run())
