"""Waiting for room on the disk, where giving up would lose weights that are only in memory."""

import errno
import os
import time
from collections.abc import Callable

from tinsmith.errors import UsageError
from tinsmith.messages import note
from tinsmith.processes import Processes
from tinsmith.runs.folder import SHORTAGE
from tinsmith.training.signals import StopRequest

# Only an error's words pass between processes, and out of the libraries that are written in Rust.
_LACKS_OF_ROOM = (SHORTAGE, *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 16.0  # under a quota each try may write gigabytes
_NAP_SECONDS = 0.05


def is_disk_full(error: UsageError) -> bool:
    return any(words in str(error) for words in _LACKS_OF_ROOM)


def wait_for_space(attempt: Callable[[], object], processes: Processes, stop: StopRequest) -> None:
    """Repeat `attempt`, which fails in all processes or in none, until it has room or the user gives up."""
    demands, pause, has_waited = stop.demands, _FIRST_PAUSE_SECONDS, False
    while True:
        try:
            attempt()
            break
        except UsageError as error:
            if not is_disk_full(error) or processes.total(stop.demands > demands)[0]:
                raise
            if not has_waited:
                cause = str(error).rpartition("; ")[0] or error
                note(f"warning: {cause}. Waiting for room, with the weights in memory; Ctrl-C gives them up")
        deadline, has_waited = time.monotonic() + pause, True
        while time.monotonic() < deadline and stop.demands == demands:
            time.sleep(_NAP_SECONDS)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    if has_waited:
        note("there is room again, and the run goes on")
