"""Time and peaks of memory, and the two speeds of a machine that all others are read against."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil
import torch

from tinsmith.bench.harness import Request, Row, Table, gib
from tinsmith.devices import release_cache, synchronize

_WARM_UPS = 3
_REPEATS = 21
_PATIENCE_SECONDS = 3.0  # a slow contender gets fewer repeats

_SAMPLING_SECONDS = 0.001
_HOST_SAMPLING_SECONDS = 0.02  # beside a card, which waits whenever a look holds up the thread that feeds it


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """From before the call until the device is idle again, so the host's share counts."""
    synchronize(device)
    start = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - start


def median_milliseconds(action: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Of one call. With several back to back, as a model's layers make them, the host's share overlaps the device's."""

    def burst() -> None:
        for _ in range(calls):
            action()

    def timings(most: int, least: int) -> list[float]:
        taken: list[float] = []
        while len(taken) < least or (len(taken) < most and sum(taken) < _PATIENCE_SECONDS):
            taken.append(seconds(burst, device))
        return taken

    timings(_WARM_UPS, 1)
    return statistics.median(timings(_REPEATS, 3)) * 1e3 / calls


def copy_bytes_per_millisecond(device: torch.device) -> float:
    """Bytes read plus bytes written by a copy that no cache holds."""
    source = torch.randn(2**29 if device.type == "cuda" else 2**27, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_milliseconds(lambda: target.copy_(source), device)


def dtype_name(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def machine(request: Request) -> Iterator[Table]:
    device, side = request.device, {"cuda": 8192, "cpu": 1024}.get(request.device.type, 4096)
    matrix = torch.randn(side, side, dtype=request.dtype, device=device)
    matmul = {"TFLOP/s": 2 * side**3 / median_milliseconds(lambda: matrix @ matrix, device) / 1e9}
    copy = {"GB/s, read and written": copy_bytes_per_millisecond(device) / 1e6}
    rows = [Row(f"a {dtype_name(matrix.dtype)} matmul, side {side:,}", figures=matmul), Row("a copy", figures=copy)]
    yield Table("The machine", rows)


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
    """From the allocator's counters if it has any, else by looking again and again. Complete once the block ends."""
    found, process, done = Peaks(device.type == "cpu"), psutil.Process(), threading.Event()

    def look() -> None:
        found.host = max(found.host, process.memory_info().rss)
        if device.type == "mps":
            found.raise_to(torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory())

    def watch() -> None:
        while not done.wait(_HOST_SAMPLING_SECONDS if device.type == "cuda" else _SAMPLING_SECONDS):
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
