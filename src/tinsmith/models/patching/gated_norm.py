"""The RMSNorm after a linear attention, whose result a gate then scales."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tinsmith import ops
from tinsmith.models.patching import probing
from tinsmith.models.patching.stand_ins import Noise
from tinsmith.nn.instances import overrides_of
from tinsmith.ops.gated_rms_norm import ACTIVATIONS

KIND = "gated_norm"


def is_candidate(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and "Gated" in type(module).__name__


def fuse(module: nn.Module) -> str | None:
    """Returns why not, if the module is left as it was."""
    if any(isinstance(each, _Fused) for each in overrides_of(module)):
        return None
    weight = getattr(module, "weight", None)
    if weight is None or weight.dim() != 1 or len(inspect.signature(type(module).forward).parameters) != 3:
        return probing.differs(module)
    names = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    return probing.fuse_first(module, [_Fused(name, each) for name in names for each in ACTIVATIONS], _calls)


def _calls(copy: Any, noise: Noise) -> Iterator[probing.Call]:
    width = len(copy.weight)
    for scale in probing.SCALES:
        yield (noise(2, 3, width, scale=scale) + scale / 2, noise(2, 3, width, scale=min(3 * scale, 50))), {}


@dataclass(frozen=True)
class _Fused:
    eps: str  # the attribute's name
    activation: str

    def __call__(self, base: Any) -> dict[str, Any]:
        name, activation, signature = self.eps, self.activation, inspect.signature(base.forward)

        def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
            given = signature.bind(self, *args, **kwargs).args[1:] if kwargs else args
            x, gate = (*given, None)[:2]
            if x is None or gate is None or (gate.shape, gate.dtype) != (x.shape, x.dtype):
                return base.forward(self, *args, **kwargs)
            return ops.gated_rms_norm(x, gate, self.weight, getattr(self, name), activation=activation)

        return {"forward": forward}
