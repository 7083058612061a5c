"""What a run holds besides its tensors, and the settings of the allocators that keep that small.

Those are read from the environment once, so importing this module does not import torch.
"""

import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tinsmith.sizes import GIB, MIB

_HIGH, _LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"
_CUDA_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_TUNABLES, _NO_THREAD_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_RESTARTED = "_TINSMITH_RESTARTED"  # glibc takes its own variable away from a privileged program
_MOST_RATIO = 2.0  # torch refuses a higher mark
_HEAP_BYTES = GIB  # below the low mark, MPS opens a heap of this size for any tensor of 10 to 512 MiB
# The allocator refuses a tensor if that and all heaps together pass the high mark, even one for which a heap has room.
# So the last whole heap must end a heap's length below it, or its room could not be used.
_BETWEEN_MARKS = 2 * _HEAP_BYTES
_LEAST_RATIO = 1e-6  # 0 would be no mark
# From each size of Mac on, in GiB. Apple does not document these; they are from users' logs of macOS 26.
_METAL_SHARES = {0: 2 / 3, 16: 0.74, 32: 0.78, 64: 0.81, 128: 0.84}
_SET_BY_USER = frozenset(name for name in (_HIGH, _LOW, *_CUDA_SETTINGS) if os.environ.get(name))
LIFT_THE_LIMIT = f"To let the Mac swap instead, set {_HIGH}=0"

# In some containers psutil cannot count the pages moved, which is not asked here. A filter around each step's call
# would make Python forget which other warnings it has shown already.
warnings.filterwarnings("ignore", "'sin' and 'sout' swap memory stats", RuntimeWarning)


class Overhead(NamedTuple):
    """Of a kind of device. `tinsmith bench plans` holds these against whole runs."""

    process: int  # Python, the libraries, compiled kernels and staging buffers
    heaps: int  # what the allocator leaves unused of its last ones, in any but a tiny run
    fragmentation: float  # as a share of the tensors that come and go in a step
    convolutions: int = 0  # what the process grows by once it has run some

    def slack(self, held: int, passing: int) -> int:
        """What the allocator takes beyond so many bytes of tensors."""
        return min(self.heaps, held + passing) + int(self.fragmentation * passing)


OVERHEADS = {
    "cpu": Overhead(830 * MIB, 100 * MIB, 0.15),
    "cuda": Overhead(1600 * MIB, 128 * MIB, 0.01, 768 * MIB),
    "mps": Overhead(GIB, _HEAP_BYTES, 0.05),  # not measured: from the source of the allocator, and the other two
}


def metal_share(memory: int) -> int:
    """The working set that Metal recommends on a Mac with so much memory."""
    return int(memory * max(share for least, share in _METAL_SHARES.items() if memory >= least * GIB))


def _installed_memory() -> int:
    import psutil  # which `--help` does without

    return int(psutil.virtual_memory().total)


def swap_in_use() -> int:
    """By the whole machine: a run suffers whichever program's pages are being moved."""
    import psutil

    with suppress(OSError, RuntimeError):
        return int(psutil.swap_memory().used)
    return 0  # a sandbox may not say


def configure_allocators(limit: int | None = None) -> None:
    """For a process that may hold `limit` bytes in all, or else Metal's share. What the user has set stays."""
    if sys.platform == "darwin":
        marks = _watermarks(limit, metal_share(_installed_memory()))
        os.environ.update({name: f"{ratio:.4g}" for name, ratio in marks.items()})
    # Segments that grow leave no holes between them. WSL's driver fails to map them.
    elif _SET_BY_USER.isdisjoint(_CUDA_SETTINGS) and "microsoft" not in platform.release().lower():
        os.environ[_CUDA_SETTINGS[0]] = "expandable_segments:True"


@contextmanager
def granting(limit: int | None) -> Iterator[None]:
    """Raises the high mark to what the plan counts on, where Metal's real share is not the one that was assumed."""
    import torch

    if sys.platform != "darwin" or _HIGH in _SET_BY_USER or not torch.backends.mps.is_available():
        yield
        return
    shares = metal_share(_installed_memory()), torch.mps.recommended_max_memory()

    def grant(size: int | None) -> None:
        torch.mps.set_per_process_memory_fraction(max(_watermarks(size, share)[_HIGH] for share in shares))

    grant(limit)
    try:
        yield
    finally:
        grant(None)


def restart_without_thread_cache() -> None:
    """Replaces this process by one whose glibc caches no small blocks, which can only be chosen at a start.

    It would cache the scraps beside each aligned tensor. A freed tensor then cannot be joined to its neighbours, and is
    too short for another of its size: a checkpointed step on a CPU left four times its activations unused.
    """
    tunables = os.environ.get(_TUNABLES, "")
    if platform.libc_ver()[0] == "glibc" and "glibc.malloc." not in tunables and _RESTARTED not in os.environ:
        added = {_TUNABLES: ":".join(filter(None, [tunables, _NO_THREAD_CACHE])), _RESTARTED: "1"}
        with suppress(OSError):  # the run then only takes more memory
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | added)


def _watermarks(limit: int | None, share: int) -> dict[str, float]:
    """As ratios to Metal's share. torch's own, 1.4 and 1.7, lie beyond a Mac's memory, so it would swap and not fail.

    Above the low mark the allocator frees its cache and opens no heap that is larger than its tensor; at the high one
    it fails. A mark of 0 is none, and torch refuses a low one above the high one.
    """
    room = max((limit or share) - OVERHEADS["mps"].process, _HEAP_BYTES)
    high = _given(_HIGH) or min(max(room / share, _given(_LOW)), _MOST_RATIO)
    ours = min(high, room / share)
    marks = {_HIGH: high, _LOW: min(max(ours - _BETWEEN_MARKS / share, _LEAST_RATIO), high)}
    return {name: ratio for name, ratio in marks.items() if name not in _SET_BY_USER}


def _given(name: str) -> float:
    with suppress(ValueError):  # torch reads what is no number as 0
        return float(os.environ[name]) if name in _SET_BY_USER else 0
    return 0
