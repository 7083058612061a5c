"""Wall-clock timing, and the tables that benchmarks report."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tinsmith.devices import release_cache, synchronize

_WARM_UPS = 3
_REPEATS = 21
_PATIENCE_SECONDS = 4.0  # a slow contender gets fewer repeats


@dataclass
class Row:
    name: str
    milliseconds: float | None = None
    floor_milliseconds: float | None = None  # the bytes that must move, at this run's copy bandwidth
    extra_bytes: int | None = None
    note: str = ""


@dataclass
class Table:
    title: str
    rows: list[Row] = field(default_factory=list)


def median_milliseconds(action: Callable[[], object], device: torch.device) -> float:
    """From before the call until the device is idle again, so the host's share counts."""

    def timings(most: int, least: int) -> list[float]:
        seconds: list[float] = []
        while len(seconds) < least or (len(seconds) < most and sum(seconds) < _PATIENCE_SECONDS):
            synchronize(device)
            start = time.perf_counter()
            action()
            synchronize(device)
            seconds.append(time.perf_counter() - start)
        return seconds

    timings(_WARM_UPS, 2)
    return statistics.median(timings(_REPEATS, 3)) * 1e3


def copy_bytes_per_millisecond(device: torch.device) -> float:
    """Bytes read plus bytes written by a copy that no cache holds."""
    source = torch.randn(2**29 if device.type == "cuda" else 2**27, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_milliseconds(lambda: target.copy_(source), device)


def contend(name: str, measure: Callable[[], Row], device: torch.device) -> Row:
    """A peer that is missing, or fails on this device, is reported and does not end the run."""
    try:
        return measure()
    except ImportError as error:
        return Row(name, note=f"not installed ({error.name})")
    except Exception as error:
        return Row(name, note=f"fails here: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:80]}")
    finally:
        gc.collect()
        release_cache(device)
