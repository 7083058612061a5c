"""Lets a script that was written for a Mac run without one, for as long as the audit lasts."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tinsmith import split_k
from tinsmith.audit import sites
from tinsmith.audit.placement import Place, Placement, device_type

_MILLISECONDS = 1000


class _Event:
    """The CPU has finished each op by the time that it returns."""

    def __init__(self, *_: object, **__: object) -> None:
        self._time = 0.0

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._time - self._time) * _MILLISECONDS

    def query(self) -> bool:
        return True

    def synchronize(self, stream: object = None) -> None:
        """There is nothing to wait for."""

    wait = synchronize


@contextlib.contextmanager
def mps_stand_ins(placement: Placement) -> Iterator[None]:
    def storage_to_mps(storage: torch.UntypedStorage) -> torch.UntypedStorage:
        placement.mark(storage, Place.MPS)
        return storage

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    stand_ins: dict[object, dict[str, Any]] = {
        torch.backends.mps: {
            "is_available": _true_for_the_user(torch.backends.mps.is_available),
            "is_built": _true_for_the_user(torch.backends.mps.is_built),
            "is_macos_or_newer": lambda *_, **__: True,
            "is_macos13_or_newer": lambda *_, **__: True,
        },
        torch.mps: {
            "is_available": _true_for_the_user(torch.mps.is_available),
            **dict.fromkeys(("synchronize", "empty_cache", "set_per_process_memory_fraction"), lambda *_, **__: None),
            **dict.fromkeys(("current_allocated_memory", "driver_allocated_memory"), lambda: 0),
            "recommended_max_memory": lambda: memory,
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
            "Event": _Event,
        },
        torch: {
            "Generator": _class_with_stand_in(torch.Generator, lambda *_, **__: torch.Generator()),
            "Event": _class_with_stand_in(torch.Event, _Event),
            "is_autocast_enabled": _asked_of_the_cpu(torch.is_autocast_enabled),
            "get_autocast_dtype": _asked_of_the_cpu(torch.get_autocast_dtype),
        },
        torch.autocast: {"__init__": _autocast_on_the_cpu(torch.autocast.__init__)},
        # `torch.load(map_location="mps")` ends here.
        torch.UntypedStorage: {"mps": storage_to_mps},
        # A verdict must not depend on what the process did before the audit.
        split_k: {"is_enabled": False},
    }
    with contextlib.ExitStack() as stack:
        for owner, replacements in stand_ins.items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **replacements))
        yield


def _true_for_the_user(real: Callable[[], bool]) -> Callable[[], bool]:
    # Libraries remember the answer for the life of the process, so they get the true one.
    return lambda: sites.caller() is sites.Owner.USER or real()


def _asked_of_the_cpu(real: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: real("cpu") if "mps" in (*args, *kwargs.values()) else real(*args, **kwargs)


def _autocast_on_the_cpu(real: Callable[..., None]) -> Callable[..., None]:
    default = torch.get_autocast_dtype("mps")

    def initialize(self: object, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "mps":
            device_type, dtype = "cpu", dtype or default
        real(self, device_type, dtype, *args, **kwargs)

    return initialize


def _class_with_stand_in(real: type, stand_in: Callable[..., object]) -> type:
    """A class that passes for `real`, and makes one unless it is given the device "mps"."""

    class Redirecting(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: object, **kwargs: object) -> object:
            if cls is not redirecting:
                return super().__call__(*args, **kwargs)
            on_mps = "mps" in map(device_type, (*args, *kwargs.values()))
            return (stand_in if on_mps else real)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is redirecting else bool(super().__instancecheck__(instance))

    redirecting: type = Redirecting(real.__name__, (real,), {"__module__": real.__module__})
    return redirecting
