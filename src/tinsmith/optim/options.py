"""Checks an optimizer's options and parameters. Nothing that would change the maths is ignored."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.ops.quantization.trainable import as_stored
from tinsmith.optim import shards
from tinsmith.optim.state import WIDTHS

Group = dict[str, Any]

_SPEED_HINTS = ("fused", "foreach")
# Other optimizers' options, with the one value that describes what Tinsmith does.
_FIXED = {
    **dict.fromkeys(("amsgrad", "capturable", "differentiable", "is_paged"), False),
    **dict.fromkeys(("relative_step", "scale_parameter", "warmup_init"), False),
    **dict.fromkeys(("bf16_stochastic_round", "block_wise", "correct_bias"), True),
    "offload_dir": None,
    "percentile_clipping": 100,
    "min_8bit_size": 4096,
}
FOREIGN_OPTIONS = (*_SPEED_HINTS, *_FIXED)
# A group may carry labels of the user's own, but these are what other optimizers compute with.
_REFUSED_IN_GROUPS = ("optim_bits", "block_size", "master_weight_bits", "max_unorm", "skip_zeros")


def check_keywords(keywords: Mapping[str, Any], owner: str, own: Iterable[str]) -> None:
    if unknown := [name for name in keywords if name not in FOREIGN_OPTIONS]:
        cause = f"{owner} has no option {', '.join(map(repr, unknown))}"
        raise TypeError(f"{cause}; remove it, unless it means one of {', '.join(own)}")
    check_foreign_options(keywords)


def check_foreign_options(options: Mapping[str, Any], refused: tuple[str, ...] = ()) -> None:
    if options.get("offload_dir") is not None:
        raise UsageError(Phrase("{offload_dir} holds for all groups"), "give it to the optimizer, not to a group")
    for name in options:
        if name in _REFUSED_IN_GROUPS or name in refused or (name in _FIXED and options[name] != _FIXED[name]):
            setting = Setting(name, options[name])
            raise UsageError(Phrase("Tinsmith's optimizers do not support {}", setting), "leave it out")


def check_settings(group: Group) -> None:
    """The options that every rule has."""
    check_width(group["state_bits"])
    limit, backend = group["max_grad_norm"], group["compile_backend"]
    if limit is not None and not number(limit, "max_grad_norm") > 0:
        raise UsageError(Phrase("{max_grad_norm} must be above 0, or None for no clipping; got {!r}", limit))
    if backend is not None and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise UsageError(
            Phrase("{compile_backend} must name a torch.compile back end, such as 'inductor'; got {!r}", backend)
        )


def check_width(bits: object) -> None:
    if not isinstance(bits, numbers.Integral) or bits not in WIDTHS:
        raise UsageError(Phrase("{state_bits} must be 4, 8, 16 or 32, got {!r}", bits))


def check_not_capturing() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UsageError("this optimizer cannot be captured in a CUDA graph, which would reuse its rounding noise")


def betas_of(group: Group) -> tuple[float, float]:
    try:
        first, second = group["betas"]
    except (TypeError, ValueError):
        raise UsageError(Phrase("{betas} must be a pair of numbers, got {!r}", group["betas"])) from None
    return _within(first, "betas", 1), _within(second, "betas", 1)


def seed_of(group: Group) -> int:
    """As an int64. It is None only until the first step."""
    seed = 0 if group["seed"] is None else group["seed"]
    if not isinstance(seed, numbers.Integral) or not -(2**63) <= int(seed) < 2**64:
        raise UsageError(Phrase("{seed} must be an int of at most 64 bits, or None; got {!r}", seed))
    return (int(seed) + 2**63) % 2**64 - 2**63


def number(value: object, name: str) -> float:
    if isinstance(value, float | numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    raise UsageError(Phrase("{} must be a number, got {!r}", Setting(name), value))


def non_negative(group: Group, name: str, below: float = math.inf) -> float:
    """The group's option of that name, checked."""
    return _within(group[name], name, below)


def _within(value: object, name: str, below: float) -> float:
    given = number(value, name)
    if not 0 <= given < below:
        bound = "finite" if below > 1 else "below 1"
        raise UsageError(Phrase("{} must be at least 0 and {}, got {}", Setting(name), bound, given))
    return given


def numbered(groups: list[Group]) -> list[tuple[int, Tensor]]:
    """Every parameter, with the number of its group. Its index in this list picks its rounding noise."""
    return [(number, parameter) for number, group in enumerate(groups) for parameter in group["params"]]


def max_grad_norm_of(groups: list[Group]) -> float | None:
    limit = groups[0]["max_grad_norm"]
    if any(group["max_grad_norm"] != limit for group in groups):
        raise UsageError(Phrase("{max_grad_norm} bounds the norm over all groups, so it cannot differ between them"))
    return None if limit is None else float(limit)


def check_distinct(parameters: list[Tensor]) -> None:
    """Two updates of the same memory would race."""
    seen = set()
    for index, parameter in enumerate(parameters):
        key = _first_element(parameter) or id(parameter)
        if key in seen:
            raise UsageError(f"parameter {index} is listed twice, or shares its memory", "list each weight once")
        seen.add(key)


def _first_element(parameter: Tensor) -> tuple[int, int] | None:
    """Its storage and offset, if it has any."""
    is_on_disk = getattr(parameter, "is_table", False)  # asking for its data would read it in
    if is_on_disk or torch.nn.parameter.is_lazy(parameter) or type(parameter.data) is not Tensor:
        return None
    if parameter.layout != torch.strided or parameter.is_meta or parameter.numel() == 0:
        return None
    return parameter.untyped_storage()._cdata, int(parameter.storage_offset()) * parameter.element_size()


def check_parameter(parameter: Tensor) -> None:
    """Called before a parameter gets its state."""
    what = f"a parameter of shape {list(parameter.shape)}"
    parameter = as_stored(shards.local(parameter))
    if type(parameter.data) is not Tensor:
        raise UsageError(f"{what} is a {type(parameter.data).__name__}", "Tinsmith's optimizers take plain tensors")
    if parameter.layout != torch.strided:
        raise UsageError(f"{what} is sparse", "Tinsmith's optimizers take dense tensors")
    # Each axis must step over all that the axes with smaller strides reach.
    reach = 0
    for stride, size in sorted(zip(parameter.stride(), parameter.shape, strict=True)):
        if size > 1 and stride <= reach and parameter.numel() > 0:
            raise UsageError(f"{what} has elements that may share memory, as expand() makes", "clone it")
        reach += stride * (size - 1)


def check_dtypes(weights: torch.dtype, gradients: torch.dtype) -> None:
    if weights not in KERNEL_DTYPES:
        raise UsageError(f"Tinsmith's optimizers take float32, bfloat16 and float16 parameters, not {weights}")
    if gradients not in (weights, torch.float32):
        raise UsageError(f"a {weights} parameter needs a gradient of that dtype or of float32, not {gradients}")
