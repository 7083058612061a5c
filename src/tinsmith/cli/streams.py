"""Standard streams that were closed."""

import os
import sys


def reopen_closed_streams() -> None:
    """After `>&-` Python has no stream, and the next file to be opened would get its descriptor, and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8", errors="replace"))  # noqa: PTH123, SIM115
