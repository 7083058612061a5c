"""RMSNorm, which scales by its weight, by 1 + weight as in Gemma, or by nothing."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith import ops
from tinsmith.models.patching import probing
from tinsmith.models.patching.stand_ins import Noise, signature, stand_in
from tinsmith.nn.instances import overrides_of

KIND = "rms_norm"
_WIDTHS = (96, 256)  # for a norm that takes any


def is_candidate(module: nn.Module) -> bool:
    """One that calls itself an RMSNorm, or that is one under another name, as T5's is. Gated ones are another part."""
    names = [kind.__name__ for kind in type(module).__mro__]
    if not any("Norm" in name for name in names) or "Gated" in names[0] or isinstance(module, nn.LayerNorm):
        return False
    return any("RMSNorm" in name for name in names) or _is_fused(module) or any(_agreeing(module))


def fuse(module: nn.Module) -> str | None:
    """Returns why not, if the module is left as it was."""
    if _is_fused(module):
        return None
    if (weight := getattr(module, "weight", None)) is not None and weight.dim() != 1:
        return "its weight is not a vector"
    return probing.fuse_first(module, _variants(module), _calls)


def _is_fused(module: nn.Module) -> bool:
    return any(isinstance(each, _Fused) for each in overrides_of(module))


def _agreeing(module: nn.Module) -> Iterator[bool]:
    return (probing.agrees(module, each, _calls) for each in _variants(module))


def _variants(module: nn.Module) -> list["_Fused"]:
    names = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float | None)]
    if not names or module._modules or len(inspect.signature(type(module).forward).parameters) != 2:
        return []
    if module._parameters.get("weight") is None:
        return [_Fused(name, None, "input") for name in names]
    result = probing.remembered((signature(module), _result_dtype), lambda: _result_dtype(module)) or "input"
    return [_Fused(name, offset, result) for name in names for offset in (0.0, 1.0)]


def _result_dtype(module: nn.Module) -> str:
    """Whose dtype the result has, where those of the input and the weight differ."""
    copy = stand_in(module)
    x = torch.ones(1, 1, len(copy.weight))
    widens, narrows = copy(x.bfloat16()).dtype == torch.float32, False
    if widens:
        copy.weight = nn.Parameter(copy.weight.bfloat16())
        narrows = copy(x).dtype == torch.bfloat16
    return "weight" if narrows else "wider" if widens else "input"


def _calls(copy: Any, noise: Noise) -> Iterator[probing.Call]:
    weight = getattr(copy, "weight", None)  # which may be a buffer that only gives the width
    for width in getattr(copy, "normalized_shape", _WIDTHS) if weight is None else weight.shape:
        for scale in probing.SCALES:
            yield (noise(2, 3, width, scale=scale) + scale / 2,), {}  # with a mean, which a LayerNorm would take out


@dataclass(frozen=True)
class _Fused:
    eps: str  # the attribute's name
    offset: float | None  # None without a weight
    result: str  # as `_result_dtype` gives it

    def __call__(self, base: Any) -> dict[str, Any]:
        name, offset, result = self.eps, self.offset, self.result

        def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
            (x,) = args or kwargs.values()
            if (eps := getattr(self, name)) is None:  # as torch's own takes it
                eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
            if offset is None:
                return ops.rms_norm(x, x.new_ones(x.shape[-1]), eps)
            weight = self.weight
            output = ops.rms_norm(x, weight, eps, offset=offset)
            if result == "input" or weight.dtype == x.dtype:
                return output
            return output.to(weight.dtype if result == "weight" else torch.promote_types(x.dtype, weight.dtype))

        return {"forward": forward}
