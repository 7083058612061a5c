"""A rehearsal exchanges a layer's weights and labels for a while, which no other thread may see."""

import contextlib
import threading
from collections.abc import Iterator

import torch


class Gate:
    """Any number of threads may be inside, as a `with` block."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._inside: list[None] = []

    def __enter__(self) -> None:
        # Autograd's thread must not wait, since the rehearsal may be waiting for it.
        with contextlib.nullcontext() if torch._C._current_graph_task_id() >= 0 else self._lock:
            self._inside.append(None)

    def __exit__(self, *_: object) -> None:
        self._inside.pop()

    @contextlib.contextmanager
    def closed(self) -> Iterator[bool]:
        """For a thread inside: keeps others from coming in, and tells whether it is alone."""
        with self._lock:
            yield len(self._inside) == 1
