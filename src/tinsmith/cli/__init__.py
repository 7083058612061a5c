"""The `tinsmith` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(arguments) -> exit status`. Those modules
import torch inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tinsmith import __version__
from tinsmith.errors import KernelUnavailableError, UsageError

_COMMANDS = {
    "finetune": "fine-tune a model on text, conversations or images",
    "plan": "say how much memory a run needs, and what to change if it will not fit",
    "data": "show what a data file would be trained on",
    "generate": "continue a prompt, or chat with a model",
    "eval": "score a model by its perplexity on a file, or on lm-eval's tasks",
    "export": "write a run's result as a merged model for transformers or llama.cpp",
    "demo": "fine-tune a small model on a built-in sample, and show an answer before and after",
    "doctor": "report versions, devices, back ends and self-tests",
    "audit": "run a script on the CPU and list what would break on MPS",
    "bench": "time this machine beside the installed peers",
}
_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tinsmith", description="Memory-lean fine-tuning on Metal, CUDA and CPUs.")
    parser.add_argument("--version", action="version", version=f"tinsmith {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        # An abbreviated flag would stop working on the day a second flag shares its prefix.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser(words[0] if words else None).parse_args(words)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except (UsageError, KernelUnavailableError) as error:
        print(f"tinsmith: error: {error}", file=sys.stderr)
        return _USAGE_STATUS
    except KeyboardInterrupt:
        print("tinsmith: interrupted", file=sys.stderr)
        return _INTERRUPTED_STATUS
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return _BROKEN_PIPE_STATUS
    return status
