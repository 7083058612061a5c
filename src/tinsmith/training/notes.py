"""What a run tells the user, on stderr."""

import sys
from contextlib import suppress

from tinsmith.errors import printable
from tinsmith.training.processes import launched


def note(text: str) -> None:
    # Ctrl-C also ends the `tee` that a run writes to, and the model must be saved all the same.
    with suppress(OSError):
        if launched().is_main:
            print(printable(text), file=sys.stderr, flush=True)
