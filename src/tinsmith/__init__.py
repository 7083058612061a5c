"""Memory-lean fine-tuning with PyTorch on Metal, CUDA and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tinsmith import audit as audit
    from tinsmith import errors as errors
    from tinsmith import ops as ops
    from tinsmith import optim as optim
    from tinsmith.backends import use_backend as use_backend
    from tinsmith.devices import device as device
    from tinsmith.models.loading import from_pretrained as from_pretrained
    from tinsmith.models.merging import merge as merge
    from tinsmith.models.patching import PatchReport as PatchReport
    from tinsmith.models.quantized import quantize as quantize
    from tinsmith.ops.attention import replace_sdpa as replace_sdpa
    from tinsmith.patching import patch as patch

__version__ = "0.1.0"

# Names load on first use, so that `tinsmith --help` does not wait for torch.
_SUBMODULES = ("audit", "errors", "ops", "optim")
_FUNCTIONS = {
    "PatchReport": "models.patching",
    "device": "devices",
    "from_pretrained": "models.loading",
    "merge": "models.merging",
    "patch": "patching",
    "quantize": "models.quantized",
    "replace_sdpa": "ops.attention",
    "use_backend": "backends",
}
__all__ = sorted([*_SUBMODULES, *_FUNCTIONS])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
