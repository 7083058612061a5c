"""What a run tells the user, on stderr."""

import sys
from contextlib import suppress

from tinsmith.training.processes import launched

_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6}


def note(text: str) -> None:
    # Ctrl-C also ends the `tee` that a run writes to, and the model must be saved all the same.
    with suppress(OSError):
        if launched().is_main:
            print(text, file=sys.stderr, flush=True)


def disk_size(size: float) -> str:
    unit = next((unit for unit, least in _UNITS.items() if size >= least), "MB")
    return f"{size / _UNITS[unit]:,.1f} {unit}"
