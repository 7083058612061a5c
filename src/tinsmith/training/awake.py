"""Holding off idle sleep. Closing the lid still sleeps a laptop; the run then goes on when it wakes."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SYSTEMD_RUNS = Path("/run/systemd/system")


def _inhibitor() -> list[str]:
    if sys.platform == "darwin":
        return ["caffeinate", "-i"]
    return ["systemd-inhibit", "--what=idle", "--who=tinsmith", "--why=training"] if _SYSTEMD_RUNS.is_dir() else []


@contextmanager
def stay_awake() -> Iterator[None]:
    with ExitStack() as stack:
        if command := _inhibitor():
            # The hold lasts while `cat` does, and that ends with its input: with this process, however it dies.
            # In a session of its own, it outlasts the Ctrl-C after which the run still has to save.
            with suppress(OSError):
                quiet = subprocess.DEVNULL
                stack.enter_context(
                    subprocess.Popen(
                        [*command, "cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
                    )
                )
        yield
