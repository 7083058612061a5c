"""`tinsmith audit`: runs a script on the CPU and lists what would break on MPS."""

import argparse
import os
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

from tinsmith.errors import UsageError

_FINDINGS_STATUS = 1
_SCRIPT_FAILED_STATUS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] SCRIPT.py [ARGS ...]"
    parser.epilog = "Exit status: 0 no findings, 1 findings, 2 misuse, 3 no findings, but the script failed."
    # One list for both, or argparse would swallow a `--` that follows the script's name.
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT.py [ARGS ...]", help="the script and its own arguments"
    )


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UsageError("no script to audit. Name one: tinsmith audit SCRIPT.py [ARGS ...]")
    try:
        Path(command[0]).open("rb").close()
    except OSError as error:
        raise UsageError(f"cannot read {command[0]}: {error.strerror}. Give the path of a Python file.") from error
    script = Path(command[0]).absolute()  # as Python makes `__file__`, so that a script may change its directory
    # Python puts the script's folder where it put ours. With CUDA hidden, a script that picks a device picks the CPU.
    path = [str(script.resolve().parent), *sys.path[0 if sys.flags.safe_path else 1 :]]
    with mock.patch.multiple(sys, argv=list(command), path=path), mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        from tinsmith.audit import mps_audit

        failure: BaseException | None = None
        with mps_audit() as report:
            try:
                runpy.run_path(str(script), run_name="__main__")
            except BaseException as error:
                failure = error
    if isinstance(failure, SystemExit) and failure.code in (None, 0):
        failure = None
    if failure is not None:
        _show_failure(failure, str(script))
    print(report)
    if isinstance(failure, KeyboardInterrupt):
        raise failure
    if report.findings:
        return _FINDINGS_STATUS
    return 0 if failure is None else _SCRIPT_FAILED_STATUS


def _show_failure(failure: BaseException, script: str) -> None:
    sys.stdout.flush()
    if isinstance(failure, SystemExit):
        reason = f"the script exited with status {failure.code}" if isinstance(failure.code, int) else failure.code
        print(reason, file=sys.stderr)
    elif not isinstance(failure, KeyboardInterrupt):
        frames = failure.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(failure), failure, frames)
    print("tinsmith: the script stopped early, so the audit covers only what ran until then.", file=sys.stderr)
