"""RMSNorm, which scales by its weight or, as in Gemma, by 1 + weight."""

from typing import Any

import torch
from torch import Tensor, nn

from tinsmith import ops
from tinsmith.models.families import REFERENCES
from tinsmith.models.patching.recognition import runs_like, unknown
from tinsmith.nn.instances import has_overrides, override_methods

_PLAIN_FAMILIES = [each for each in REFERENCES if each.norm == "plain"]
_OFFSET_FAMILIES = [each for each in REFERENCES if each.norm == "offset"]


def is_norm(module: nn.Module) -> bool:
    """Whether it calls itself an RMSNorm, and so belongs in the report."""
    return any("RMSNorm" in kind.__name__ for kind in type(module).__mro__)


def fuse_norm(module: nn.Module) -> str | None:
    """Returns why not, if the module is left as it was."""
    if has_overrides(module, _plain) or runs_like(module, "RMSNorm", _PLAIN_FAMILIES):
        overrides = _plain
    elif has_overrides(module, _offset) or all(
        runs_like(module, "RMSNorm", _OFFSET_FAMILIES, each) for each in ("forward", "_norm")
    ):
        overrides = _offset
    else:
        return unknown(module)
    if not isinstance(module.weight, Tensor) or module.weight.dim() != 1:
        return "its weight is not a vector"
    override_methods(module, overrides)
    return None


def _plain(_: type) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        output = ops.rms_norm(hidden_states, self.weight, self.variance_epsilon)
        return output.to(torch.promote_types(output.dtype, self.weight.dtype))

    return {"forward": forward}


def _offset(_: type) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, offset=1.0)

    return {"forward": forward}
