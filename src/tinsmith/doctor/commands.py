"""Runs the real commands for a part."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from tinsmith.backends import use_backend
from tinsmith.bench.harness import Request
from tinsmith.doctor import Context
from tinsmith.errors import KernelFallbackWarning, KernelUnavailableError
from tinsmith.runs.settings import DEFAULT_MODEL, Settings


def request_for(context: Context, device: torch.device) -> Request:
    unused = Settings(DEFAULT_MODEL, context.scratch)
    return Request(device, context.command, unused, (), None, (), context.scratch)


@contextlib.contextmanager
def on_the_kernels(*, emulate: bool = False) -> Iterator[None]:
    """As by default, whichever back end is set. Raises at the end if a kernel fell back to the portable path."""
    with use_backend("emulator" if emulate else "auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelFallbackWarning)
        yield
    if fallbacks := [str(each.message) for each in caught if each.category is KernelFallbackWarning]:
        raise KernelUnavailableError("\n".join(fallbacks))
