"""Memory-lean fine-tuning with PyTorch on Metal, CUDA and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tinsmith import audit, errors, ops, optim
    from tinsmith.backends import use_backend
    from tinsmith.devices import device
    from tinsmith.models.loading import from_pretrained
    from tinsmith.models.merge import merge
    from tinsmith.models.patching.report import PatchReport
    from tinsmith.models.quantized import quantize
    from tinsmith.ops.attention import replace_sdpa
    from tinsmith.patching import patch

__all__ = [
    "PatchReport",
    "audit",
    "device",
    "errors",
    "from_pretrained",
    "merge",
    "ops",
    "optim",
    "patch",
    "quantize",
    "replace_sdpa",
    "use_backend",
]
__version__ = "0.1.0"

# Names load on first use, so that `tinsmith --help` does not wait for torch.
_SUBMODULES = ("audit", "errors", "ops", "optim")
_FUNCTIONS = {
    "PatchReport": "models.patching.report",
    "device": "devices",
    "from_pretrained": "models.loading",
    "merge": "models.merge",
    "patch": "patching",
    "quantize": "models.quantized",
    "replace_sdpa": "ops.attention",
    "use_backend": "backends",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
