"""Tells every layer of a text model where the samples of a packed row start, however the caller has marked them.

Attention can tell from `position_ids`, if it is given those. Convolutions and recurrences never are, so they read
transformers' keyword `seq_idx`, which few callers pass.
"""

import importlib.util
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.errors import UsageError
from tinsmith.models.patching.head_maths import named_arguments
from tinsmith.models.patching.masks import CausalMask, restarts, segments_between
from tinsmith.models.patching.packing import keeps_samples_apart
from tinsmith.nn.instances import override_methods

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_WITH_TEXT_ROW = 4  # of multimodal positions: the text's, and then time, height and width


def mark_samples(owner: nn.Module, own: Collection[nn.Module], readers: Collection[nn.Module], attends: bool) -> None:
    """Of the model's `own` modules, the `readers` have been fused and obey `seq_idx`. It `attends` with our op."""
    parameters = inspect.signature(type(owner).forward).parameters.values()
    if "input_ids" not in named_arguments(type(owner)) or not any(each.kind == each.VAR_KEYWORD for each in parameters):
        return
    if any(convolves_tokens(each) and each not in readers for each in own):
        override_methods(owner, _refusing_leaks)
    elif readers:
        override_methods(owner, _deriving)
    elif attends:
        override_methods(owner, _deriving_unless_masked)


def convolves_tokens(module: nn.Module) -> bool:
    """Whether it has a depthwise convolution, as the recurrent layers of hybrids have too."""
    return any(isinstance(child, nn.Conv1d) and child.groups > 1 for child in module.children())


def _deriving(base: Any) -> dict[str, Any]:
    return _given_samples(base, lambda model, arguments: _seq_idx(arguments))


def _deriving_unless_masked(base: Any) -> dict[str, Any]:
    """A caller's own matrix has the last word in attention: the branches of a tree restart, and see their stem."""

    def samples_of(_: Any, arguments: dict[str, Any]) -> Tensor | None:
        is_masked = any(isinstance(each, Tensor) and each.dim() > 2 for each in _masks(arguments))
        return None if is_masked else _seq_idx(arguments)

    return _given_samples(base, samples_of)


def _refusing_leaks(base: Any) -> dict[str, Any]:
    return _given_samples(base, _checked_seq_idx)


def _given_samples(base: Any, samples_of: Callable[[Any, dict[str, Any]], Tensor | None]) -> dict[str, Any]:
    named = named_arguments(base)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (samples := samples_of(self, dict(zip(named, args, strict=False), **kwargs))) is not None:
            kwargs["seq_idx"] = samples
        return base.forward(self, *args, **kwargs)

    vars(forward)["__signature__"], forward.__doc__ = inspect.signature(base.forward), base.forward.__doc__
    return {"forward": forward}


def _seq_idx(arguments: dict[str, Any]) -> Tensor | None:
    """[rows, length] int32, with no wait on the device. None where nothing marks samples, or tokens are cached."""
    if (given := arguments.get("seq_idx")) is not None:
        return given  # type: ignore[no-any-return]
    positions, bounds = arguments.get("position_ids"), arguments.get("cu_seq_lens_q")
    inputs = arguments.get("input_ids")
    inputs = arguments.get("inputs_embeds") if inputs is None else inputs
    if (positions is None and bounds is None) or inputs is None or inputs.dim() < 2 or inputs.shape[1] == 1:
        return None
    if any(_holds_tokens(cache) for name in CACHE_KEYWORDS if (cache := arguments.get(name)) is not None):
        return None
    shape = (inputs.shape[0], inputs.shape[1])
    padding = _padding(arguments, shape)
    if bounds is not None:
        return segments_between(bounds, shape, padding).to(inputs.device)
    assert positions is not None
    if positions.shape[-1] != shape[1] or positions.dim() not in (2, 3):
        return None
    if positions.dim() == 3 and len(positions) == _WITH_TEXT_ROW:
        positions = positions[0]
    return restarts(positions, padding).expand(shape).contiguous().to(inputs.device)


def _holds_tokens(cache: Any) -> bool:
    """A static cache counts on the device, and a paged one not at all. Both serve generation only."""
    count = cache.get_seq_length() if hasattr(cache, "get_seq_length") else None
    return not isinstance(count, int) or count > 0


def _masks(arguments: dict[str, Any]) -> list[Any]:
    """An outer model may have made one for each kind of layer already."""
    mask = arguments.get("attention_mask")
    return list(mask.values()) if isinstance(mask, dict) else [mask]


def _padding(arguments: dict[str, Any], shape: tuple[int, int]) -> Tensor | None:
    for each in _masks(arguments):
        found = each.padding if isinstance(each, CausalMask) else each
        if isinstance(found, Tensor) and found.shape == shape:
            return found.bool()
    return None


def _checked_seq_idx(model: Any, arguments: dict[str, Any]) -> Tensor | None:
    """For a model with layers that mix tokens in their own way. It is trained on packed rows only if that is safe."""
    samples = _seq_idx(arguments) if model.training and not torch.compiler.is_compiling() else None
    if samples is None or samples.is_meta or bool((samples == samples[:, :1]).all()):
        return None
    # Mamba's own kernels obey it, which a probe on the CPU cannot see.
    has_kernels = samples.is_cuda and all(map(importlib.util.find_spec, ("mamba_ssm", "causal_conv1d")))
    if not (has_kernels and arguments.get("seq_idx") is not None) and not keeps_samples_apart(model):
        cause = f"in {type(model).__name__}, a sample that is packed into a row would see the one before it"
        raise UsageError(cause, "give each sample a row of its own: turn packing and padding-free batches off")
    return samples
