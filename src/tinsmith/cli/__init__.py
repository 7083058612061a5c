"""Private: the `tinsmith` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(arguments) -> exit status`. Those modules
import torch inside `run`, so that `--help` answers at once.
"""

import argparse
import errno
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tinsmith import __version__
from tinsmith.allocators import configure_allocators
from tinsmith.cli.parsing import USAGE_STATUS, Parser, as_flag, suggestion
from tinsmith.errors import KernelUnavailableError, UsageError, spelling
from tinsmith.messages import printable
from tinsmith.training.signals import exit_on_signal

COMMANDS = {
    "finetune": "fine-tune a model on text, conversations or images",
    "plan": "say how much memory a run needs, and what to change if it will not fit",
    "data": "show what a data file would be trained on",
    "generate": "answer a prompt, chat with a model, or generate images",
    "eval": "score a model by its loss on your data, or on lm-eval's tasks",
    "export": "write a run's result for transformers, diffusers, llama.cpp, Ollama or mlx-lm",
    "demo": "fine-tune a small model on a built-in sample, and show an answer before and after",
    "doctor": "report versions, devices, back ends and self-tests",
    "audit": "run a script on the CPU and list what would break on MPS",
    "bench": "time this machine beside the installed peers",
}
_INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141


@spelling(as_flag)
def command_parser(name: str) -> Parser:
    # An abbreviated flag would stop working on the day a second flag shares its prefix.
    parser = Parser(prog=f"tinsmith {name}", description=COMMANDS[name], allow_abbrev=False)
    module = importlib.import_module(f"{__name__}.{name}")
    module.add_arguments(parser)
    parser.set_defaults(run=module.run, spell=parser.spell)
    return parser


def _answer_without_a_command(words: Sequence[str]) -> NoReturn:
    parser = Parser(
        prog="tinsmith",
        description="Memory-lean fine-tuning on Metal, CUDA and CPUs.",
        epilog="To begin, try `tinsmith demo`. `tinsmith COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"tinsmith {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if not words:
        parser.exit(USAGE_STATUS, parser.format_help())
    if words[0].startswith("-"):
        parser.parse_known_args(words[:1])  # --help and --version end here
        parser.error(f"a command comes before {words[0]}, as in `tinsmith finetune --data FILE`")
    choices = suggestion(words[0], COMMANDS) or f"; choose from {', '.join(COMMANDS)}"
    parser.error(f"there is no command {words[0]!r}{choices}")


def parse(words: Sequence[str]) -> argparse.Namespace:
    if not words or words[0] not in COMMANDS:
        _answer_without_a_command(words)
    return command_parser(words[0]).parse(words[1:])


def main(argv: Sequence[str] | None = None) -> int:
    _reopen_closed_streams()
    arguments = parse(sys.argv[1:] if argv is None else argv)
    configure_allocators()
    with spelling(arguments.spell), exit_on_signal():
        return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except (UsageError, KernelUnavailableError) as error:
        print(f"tinsmith: error: {printable(error)}", file=sys.stderr)
        return USAGE_STATUS
    except KeyboardInterrupt:
        print("tinsmith: interrupted", file=sys.stderr)
        return _INTERRUPTED_STATUS
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        if error.errno != errno.EPIPE:  # which is how `| head` ends a command, and no fault
            print(f"tinsmith: error: cannot write the output ({error.strerror}); make room", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return _BROKEN_PIPE_STATUS if error.errno == errno.EPIPE else USAGE_STATUS
    return status


def _reopen_closed_streams() -> None:
    """After `>&-` Python has no stream, and the next file to be opened would get its descriptor, and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8", errors="replace"))  # noqa: PTH123, SIM115
