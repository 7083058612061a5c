"""Decides where a call runs, and keeps the safety net: no GPU kernel sees a user's tensors before its self-test."""

import contextlib
import enum
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tinsmith import split_k
from tinsmith.backends import current_backend
from tinsmith.errors import KernelFallbackWarning, KernelUnavailableError, UsageError
from tinsmith.native import library


class Route(enum.Enum):
    PORTABLE = "portable"
    NATIVE = "native"
    EMULATED = "emulated"


class Place(NamedTuple):
    """A device, as a kernel reaches it."""

    device: torch.device
    emulate: bool = False

    def __str__(self) -> str:
        return "the emulator" if self.emulate else str(self.device)


CPU = Place(torch.device("cpu"))


@dataclass(eq=False)
class Op:
    """`self_test(place, variant)` runs one kernel variant on a small awkward case, and raises if it is wrong."""

    name: str
    variants: tuple[Hashable, ...]
    self_test: Callable[..., None]


_lock = threading.RLock()
_passed: set[tuple[str, Place, Hashable]] = set()
_failures: dict[tuple[str, Place], str] = {}  # one bad variant takes the whole op off that device
_warned: set[tuple[str, Place]] = set()


def route(op: Op, variant: Hashable, device: torch.device, backend: str | None = None) -> Route:
    """Where this variant of the op runs on the device, under the named back end or else the current one."""
    split_k.enable()
    backend = backend or current_backend()
    if backend == "torch":
        return Route.PORTABLE
    # Every call of every op comes here, and most have passed before. A plain tuple finds an equal Place.
    if not _failures and backend != "emulator" and (op.name, (device, False), variant) in _passed:
        return Route.NATIVE
    if not has_kernels(device):
        if backend == "native":
            raise KernelUnavailableError(f"Tinsmith has no {op.name} kernel for {device}; use the back end 'auto'")
        return Route.PORTABLE
    place = Place(device, emulate=backend == "emulator" and device.type == "cpu")
    key = (op.name, place)
    if key in _failures or (*key, variant) not in _passed:
        if place.emulate:
            library.load_emulator()
        if (failure := _verdict(op, variant, place)) is not None:
            _report(op, place, failure, fatal=backend == "native")
            return Route.PORTABLE
    return Route.EMULATED if place.emulate else Route.NATIVE


def has_kernels(device: torch.device) -> bool:
    # ROCm calls itself "cuda", but has no NVRTC.
    return device.type in ("cpu", "mps") or (device.type == "cuda" and torch.version.hip is None)


def try_variant(op: Op, variant: Hashable, place: Place) -> str | None:
    """Run a self-test now. Returns why it failed, or None."""
    try:
        library.ops()
        if place.device.type == "cuda":
            library.load_nvrtc()
        if place != CPU:  # the CPU's kernels are what the others are held against
            with _plain_torch(place.device):
                op.self_test(place, variant)
    except (RuntimeError, ValueError) as error:
        if "out of memory" in str(error):  # MPS has no class for it; it says nothing about the kernel
            raise
        return str(error)
    return None


def forget_verdicts() -> None:
    """Test every kernel again at its next use."""
    with _lock:
        _passed.clear()
        _failures.clear()
        _warned.clear()


def _verdict(op: Op, variant: Hashable, place: Place) -> str | None:
    key = (op.name, place)
    with _lock:
        if key not in _failures:
            _check_cpu_isa()
            failure = try_variant(op, variant, place)
            if failure is None:
                _passed.add((*key, variant))
            else:
                _failures[key] = failure
        return _failures.get(key)


def _check_cpu_isa() -> None:
    # A mistyped TINSMITH_CPU_ISA would fail the CPU's half of a self-test; it is the user's error, not the kernel's.
    try:
        library.ops()._cpu_isa()
    except KernelUnavailableError:
        return
    except (RuntimeError, ValueError) as error:  # which of the two depends on torch's version
        raise UsageError(str(error)) from None


def _report(op: Op, place: Place, failure: str, *, fatal: bool) -> None:
    message = f"Tinsmith's {op.name} kernel does not work on {place}"
    if fatal:
        raise KernelUnavailableError(f"{message}; the back end 'auto' would take the portable path.\n{failure}")
    if (op.name, place) not in _warned:
        _warned.add((op.name, place))
        warnings.warn(
            f"{message}, so that op takes the slower portable path. None of your data was touched. "
            f"Please report this with the output of `tinsmith doctor`.\n{failure}",
            KernelFallbackWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    """Shields a self-test from the caller's modes, and the caller's modes from the self-test."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        yield
