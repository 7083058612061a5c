"""Loads the C++ library, and what it needs to reach CUDA or the emulator."""

import contextlib
import ctypes
import functools
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import tinsmith
from tinsmith.errors import KernelUnavailableError

_LEAST_TORCH = "2.14" if sys.platform == "darwin" else "2.11"
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"


def _find(stem: str) -> Path | None:
    # An editable install spreads the package over two folders.
    candidates = (Path(folder, f"lib{stem}{_SUFFIX}") for folder in tinsmith.__path__)
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def ops() -> Any:
    """`torch.ops.tinsmith`, loaded. Raises `KernelUnavailableError` if it cannot be."""
    if torch.__version__ < f"{_LEAST_TORCH}.dev0":  # torch's version compares as a version
        raise KernelUnavailableError(
            f"Tinsmith's kernels need torch {_LEAST_TORCH} or later on {platform.system()}, and this is "
            f"{torch.__version__}; upgrade it with: pip install 'torch=={_LEAST_TORCH}.*'"
        )
    path = _find("tinsmith_torch")
    if path is None:
        raise KernelUnavailableError("Tinsmith's C++ library has not been built; install the package with pip")
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise KernelUnavailableError(f"Tinsmith's C++ library does not load: {error.__cause__ or error}") from error
    for schema in torch._C._jit_get_all_schemas():
        # A kernel that only writes to its arguments has nothing to tell a tracer.
        if schema.name.startswith("tinsmith::") and schema.is_mutable and not schema.returns:
            torch.library.register_fake(schema.name)(lambda *_: None)
    return torch.ops.tinsmith


def has_emulator() -> bool:
    return _find("tinsmith_emulator") is not None


@functools.cache
def load_emulator() -> None:
    path = _find("tinsmith_emulator")
    if path is None:
        raise KernelUnavailableError(
            "the emulator back end is part of developer builds on Linux only; run `make build` in a checkout, "
            "or choose another back end"
        )
    ops()._load_emulator(str(path))


@functools.cache
def load_nvrtc() -> None:
    """Hand the library the NVRTC that came with torch, or else the system's."""
    if torch.version.cuda is None:
        raise KernelUnavailableError("this torch was built without CUDA, so it brings no NVRTC")
    name = f"libnvrtc.so.{torch.version.cuda.split('.')[0]}"
    bundled = [path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{name}")]
    if bundled:
        # NVRTC opens its builtins by name, and the loader does not search its folder.
        for builtins in bundled[0].parent.glob("libnvrtc-builtins.so.*"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(builtins))
    ops()._load_nvrtc(str(bundled[0]) if bundled else name)
