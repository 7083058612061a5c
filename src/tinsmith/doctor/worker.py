"""Runs parts in another process, and tells how each one ended."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name

from tinsmith.doctor import Context, Finding, Part

PATIENCE_SECONDS = 300.0  # for each finding
_DUMP_SECONDS = 0.5
_EXIT_SECONDS = 10.0


class Worker:
    def __init__(self, command: Callable[[Sequence[str]], int], scratch: Path) -> None:
        self._command, self._scratch, self._log = command, scratch, scratch / "log"
        self._is_busy = False
        self._pipe, theirs = multiprocessing.Pipe()
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment | {"TMPDIR": str(scratch)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so Ctrl-C reaches only this process
            )

    def run(self, part: Part) -> Iterator[Finding | Part]:
        """What the part yields. If it raises, hangs or crashes, the last finding says so."""
        self._log.write_bytes(b"")
        self._is_busy = True
        try:
            self._pipe.send((part, Context(self._command, Path(tempfile.mkdtemp(dir=self._scratch)))))
            while self._pipe.poll(PATIENCE_SECONDS):
                if (item := self._pipe.recv()) is None:
                    self._is_busy = False
                    return
                yield item
        except (EOFError, ConnectionError):
            status = self._wait(_EXIT_SECONDS) or 0
            cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
            yield {"failure": f"crashed: {cause}"}
        else:
            self._process.send_signal(signal.SIGUSR1)  # which has it write where each thread stands
            self._wait(_DUMP_SECONDS)
            yield {"failure": f"hung: stopped after {PATIENCE_SECONDS:.0f} s without a result"}

    def log(self) -> str:
        """All that was printed during the last part, by Python or by native code."""
        return self._log.read_text(encoding="utf-8", errors="replace")

    def close(self) -> None:
        self._pipe.close()
        if not self._is_busy:
            self._wait(_EXIT_SECONDS)
        if self._process.returncode is None:
            with contextlib.suppress(OSError):  # it has just gone
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it has started
            self._wait(_EXIT_SECONDS)  # not for ever: a process that is stuck in a GPU's driver cannot die

    def _wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode


def _serve(pipe: Connection) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(pipe.fileno(), False)  # or a child that outlived a crash would hide it
    with contextlib.suppress(EOFError, ConnectionError):  # there are no more parts
        while True:
            for item in _items(*pipe.recv()):
                pipe.send(item)
            pipe.send(None)


def _items(part: Part, context: Context) -> Iterator[Finding | Part]:
    try:
        yield from resolve_name(part.function)(context, *part.arguments)
    except Exception as error:
        traceback.print_exc()
        yield {"failure": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
