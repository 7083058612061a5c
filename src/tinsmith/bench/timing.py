"""Wall-clock timing, and the two speeds of a machine that all others are read against."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

from tinsmith.bench.request import Request
from tinsmith.bench.tables import Row, Table
from tinsmith.devices import has_fast_bf16, synchronize

_WARM_UPS = 3
_REPEATS = 21
_PATIENCE_SECONDS = 3.0  # a slow contender gets fewer repeats


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """From before the call until the device is idle again, so the host's share counts."""
    synchronize(device)
    start = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - start


def repeated(action: Callable[[], object], count: int) -> Callable[[], None]:
    """Calls back to back, as a model's layers make them, so that the host's share overlaps the device's."""

    def run() -> None:
        for _ in range(count):
            action()

    return run


def median_milliseconds(action: Callable[[], object], device: torch.device) -> float:
    def timings(most: int, least: int) -> list[float]:
        taken: list[float] = []
        while len(taken) < least or (len(taken) < most and sum(taken) < _PATIENCE_SECONDS):
            taken.append(seconds(action, device))
        return taken

    timings(_WARM_UPS, 1)
    return statistics.median(timings(_REPEATS, 3)) * 1e3


def copy_bytes_per_millisecond(device: torch.device) -> float:
    """Bytes read plus bytes written by a copy that no cache holds."""
    source = torch.randn(2**29 if device.type == "cuda" else 2**27, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_milliseconds(lambda: target.copy_(source), device)


def fast_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_fast_bf16(device) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def run(request: Request) -> Iterator[Table]:
    device, side = request.device, {"cuda": 8192, "cpu": 1024}.get(request.device.type, 4096)
    matrix = torch.randn(side, side, dtype=fast_dtype(device), device=device)
    matmul = {"TFLOP/s": 2 * side**3 / median_milliseconds(lambda: matrix @ matrix, device) / 1e9}
    copy = {"GB/s, read and written": copy_bytes_per_millisecond(device) / 1e6}
    rows = [Row(f"a {dtype_name(matrix.dtype)} matmul, side {side:,}", figures=matmul), Row("a copy", figures=copy)]
    yield Table("The machine", rows)
