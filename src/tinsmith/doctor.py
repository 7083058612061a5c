"""Private: what `tinsmith doctor` finds out, as plain data."""

import os
import pkgutil
import platform
from importlib import import_module, metadata
from typing import Any

import torch

import tinsmith
from tinsmith import devices, ops, optim
from tinsmith.backends import current_backend
from tinsmith.native import library, routing

_PACKAGES = ("torch", "transformers", "accelerate", "numpy")
_SETTINGS = ("TINSMITH_", "PYTORCH_MPS_", "PYTORCH_ENABLE_MPS_")


def _find_ops() -> list[routing.Op]:
    """Each that a module of `tinsmith.optim` or `tinsmith.ops` holds."""
    found = [each for root in (optim, ops) for each in pkgutil.walk_packages(root.__path__, f"{root.__name__}.")]
    values = (value for module in found for value in vars(import_module(module.name)).values())
    return sorted({value for value in values if isinstance(value, routing.Op)}, key=lambda op: op.name)


OPS = _find_ops()


def examine() -> dict[str, Any]:
    """The versions, settings and devices, with the result of every kernel's self-test on each."""
    backend = current_backend()
    return {
        "versions": {
            "tinsmith": tinsmith.__version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in _PACKAGES},
            "cuda": torch.version.cuda,
            "system": f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.platform(terse=True),
            "machine": platform.machine(),
        },
        # Folders are left out: the report is for pasting in public.
        "settings": {
            name: "(set)" if name.endswith(("_DIR", "_CXX")) else value
            for name, value in sorted(os.environ.items())
            if name.startswith(_SETTINGS)
        },
        "backend": backend,
        "library": _library(),
        "devices": [_device(device, backend) for device in devices.available_devices()],
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _library() -> dict[str, str | None]:
    try:
        return {"cpu_isa": library.ops()._cpu_isa(), "error": None}
    except (RuntimeError, ValueError) as error:
        return {"cpu_isa": None, "error": str(error)}


def _device(device: torch.device, backend: str) -> dict[str, Any]:
    place = routing.Place(device, emulate=backend == "emulator" and device.type == "cpu")
    return {
        "device": str(device),
        "name": devices.device_name(device),
        "fast_bf16": devices.has_fast_bf16(device),
        "usable_bytes": devices.usable_memory(device),
        "ops": {op.name: _op(op, place, backend) for op in OPS},
    }


def _op(op: routing.Op, place: routing.Place, backend: str) -> dict[str, Any]:
    """Runs the self-test of every variant. The CPU's kernels have none: they are what the others are held against."""
    if not routing.has_kernels(place.device):
        return {"backend": "portable", "passed": 0, "failures": {}}
    variants = op.variants[:1] if place == routing.CPU else op.variants
    try:
        if place.emulate:
            library.load_emulator()
        verdicts = {str(variant): routing.try_variant(op, variant, place) for variant in variants}
    except RuntimeError as error:  # no emulator, or no memory
        verdicts = {"all": str(error)}
    failures = {variant: verdict for variant, verdict in verdicts.items() if verdict is not None}
    kernel = "emulator" if place.emulate else {"mps": "metal"}.get(place.device.type, place.device.type)
    return {
        "backend": "portable" if failures or backend == "torch" else kernel,
        "passed": 0 if place == routing.CPU else len(verdicts) - len(failures),
        "failures": failures,
    }
