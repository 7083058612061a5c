"""Turning Ctrl-C, `kill` and a closed terminal into an orderly exit or, while training, a request to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SIGNAL_STATUS_BASE = 128  # shells report death by signal N as 128 + N
_STDERR = 2
_NOTICE = b"\nstopping after this step to save the run; Ctrl-C again quits without saving\n"


@dataclass
class StopRequest:
    signal_number: int | None = None
    is_needed: bool = True
    demands: int = 0  # the signals so far, but for a closed terminal's, which is no wish to give anything up

    def allow_interrupt(self) -> None:
        """All is saved, so from now on even a first Ctrl-C quits."""
        self.is_needed = False


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """Left alone, `kill` and a closed terminal would end the process with nothing cleaned up."""

    def leave(number: int, _frame: object) -> None:
        for each in taken:  # a second one must not cut the cleaning short
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(SIGNAL_STATUS_BASE + number)

    is_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(each) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def stop_on_signal() -> Iterator[StopRequest]:
    """The first signal is only recorded. A Ctrl-C after it raises `KeyboardInterrupt`, as usual."""
    request = StopRequest()

    def handle(number: int, _frame: FrameType | None) -> None:
        request.demands += number != signal.SIGHUP
        if request.signal_number is None and request.is_needed:
            request.signal_number = number
            # Not print: the signal may have arrived inside one, and a buffered stream cannot be entered twice.
            with suppress(OSError):
                os.write(_STDERR, _NOTICE)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    # Only the main thread may set handlers, and a signal that the parent chose to ignore stays ignored.
    on_main_thread = threading.current_thread() is threading.main_thread()
    wanted = [number for number in _SIGNALS if on_main_thread and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
