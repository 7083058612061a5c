"""What would interrupt a run: Ctrl-C, `kill` and a closed terminal become an orderly stop, and sleep is held off."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SIGNAL_STATUS_BASE = 128  # shells report death by signal N as 128 + N
_STDERR = 2
_NOTICE = b"\nstopping after this step to save the run; Ctrl-C again quits without saving\n"
_SYSTEMD_RUNS = Path("/run/systemd/system")


@dataclass
class StopRequest:
    signal_number: int | None = None
    is_needed: bool = True  # until all is saved; from then on even a first Ctrl-C quits
    demands: int = 0  # the signals so far, but for a closed terminal's, which is no wish to give anything up

    def handle(self, number: int, _frame: object) -> None:
        """The first signal is only recorded. A Ctrl-C after it raises `KeyboardInterrupt`, as usual."""
        self.demands += number != signal.SIGHUP
        if self.signal_number is None and self.is_needed:
            self.signal_number = number
            # Not print: the signal may have arrived inside one, and a buffered stream cannot be entered twice.
            with suppress(OSError):
                os.write(_STDERR, _NOTICE)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def listening(self) -> AbstractContextManager[None]:
        """Within it, signals come here. One that the parent chose to ignore stays ignored."""
        return _handling([each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN], self.handle)


def exit_on_signal() -> AbstractContextManager[None]:
    """Left alone, `kill` and a closed terminal would end the process with nothing cleaned up."""
    taken = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]

    def leave(number: int, _frame: object) -> None:
        for each in taken:  # a second one must not cut the cleaning short
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(SIGNAL_STATUS_BASE + number)

    return _handling(taken, leave)


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    with ExitStack() as stack:
        for number in numbers if is_main else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _inhibitor() -> list[str]:
    if sys.platform == "darwin":
        return ["caffeinate", "-i"]
    return ["systemd-inhibit", "--what=idle", "--who=tinsmith", "--why=training"] if _SYSTEMD_RUNS.is_dir() else []


@contextmanager
def stay_awake() -> Iterator[None]:
    """Hold off idle sleep. Closing the lid still sleeps a laptop; the run then goes on when it wakes."""
    with ExitStack() as stack:
        if command := _inhibitor():
            # The hold lasts while `cat` does, and that ends with its input: with this process, however it dies.
            # In a session of its own, it outlasts the Ctrl-C after which the run still has to save.
            with suppress(OSError):
                hold = Popen([*command, "cat"], stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
                stack.enter_context(hold)
        yield
