"""Waiting for room on the disk, where giving up would lose weights that are only in memory."""

import time
from collections.abc import Callable

from tinsmith.messages import note
from tinsmith.processes import Processes
from tinsmith.runs.folder import DiskFullError
from tinsmith.training.signals import StopRequest

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 16.0  # under a quota each try may write gigabytes
_NAP_SECONDS = 0.05


def wait_for_space(attempt: Callable[[], object], processes: Processes, stop: StopRequest) -> None:
    """Repeat `attempt`, which fails in all processes or in none, until it has room or the user gives up."""
    demands, pause, has_waited = stop.demands, _FIRST_PAUSE_SECONDS, False
    while True:
        try:
            attempt()
            break
        except DiskFullError as error:
            if processes.total(stop.demands > demands)[0]:
                raise
            if not has_waited:
                note(f"warning: {error.cause}. Waiting for room, with the weights in memory; Ctrl-C gives them up")
        deadline, has_waited = time.monotonic() + pause, True
        while time.monotonic() < deadline and stop.demands == demands:
            time.sleep(_NAP_SECONDS)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    if has_waited:
        note("there is room again, and the run goes on")
