"""Peaks of memory: from the allocator's counters where it has them, and else by looking every millisecond."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch

from tinsmith.bench.tables import gib
from tinsmith.devices import release_cache

_SAMPLING_SECONDS = 0.001


@dataclass
class Peaks:
    """In bytes. The host's is the resident set, with the libraries and any mapped file."""

    on_host: bool
    allocated: int = 0
    reserved: int = 0
    host: int = 0
    allocated_before: int = 0
    host_before: int = 0

    @property
    def rise(self) -> int:
        """Of the memory that the device's tensors are in."""
        return self.host - self.host_before if self.on_host else self.allocated - self.allocated_before

    def figures(self, *, with_host: bool = False) -> dict[str, float]:
        device = {} if self.on_host else {"GiB allocated": gib(self.allocated), "GiB reserved": gib(self.reserved)}
        return device | ({"GiB on the host": gib(self.host)} if with_host or self.on_host else {})

    def raise_to(self, allocated: int, reserved: int) -> None:
        self.allocated, self.reserved = max(self.allocated, allocated), max(self.reserved, reserved)


_open: list[Peaks] = []  # blocks may nest, and an inner one resets the counters


@contextlib.contextmanager
def peaks(device: torch.device) -> Iterator[Peaks]:
    """The result is complete once the block has ended."""
    found, process, done = Peaks(device.type == "cpu"), psutil.Process(), threading.Event()

    def look() -> None:
        found.host = max(found.host, process.memory_info().rss)
        if device.type == "mps":
            found.raise_to(torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory())

    def watch() -> None:
        while not done.wait(_SAMPLING_SECONDS):
            look()

    release_cache(torch.device("cpu"))  # or the block would be served from freed memory that is still resident
    _read_counters(device)
    _open.append(found)
    _read_counters(device)
    look()
    found.allocated_before, found.host_before = found.allocated, found.host
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()
        look()
        _read_counters(device)
        _open.pop()


def _read_counters(device: torch.device) -> None:
    """And resets them."""
    if device.type == "cpu":
        return
    allocator = torch.cuda if device.type == "cuda" else torch.accelerator
    with contextlib.suppress(RuntimeError):  # older releases of torch have none for MPS
        counters = allocator.memory_stats(device)
        allocator.reset_peak_memory_stats(device)
        for each in _open:
            each.raise_to(counters.get("allocated_bytes.all.peak", 0), counters.get("reserved_bytes.all.peak", 0))
