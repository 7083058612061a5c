"""Attention, through transformers' own interface for it."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask

from tinsmith import ops
from tinsmith.errors import UsageError
from tinsmith.models.patching import probing
from tinsmith.models.patching.masks import CausalMask, make_mask, segments_between
from tinsmith.models.patching.samples import convolves_tokens
from tinsmith.models.patching.small_models import output_of, small_copy, some_tokens
from tinsmith.models.patching.stand_ins import Noise, signature, stand_in
from tinsmith.nn.instances import override_methods

IMPLEMENTATION = "tinsmith"
# For models that know only the eager attention's masks: dense, added to the scores, and hiding nothing if absent.
_WITH_EAGER_MASKS = "tinsmith_additive"
_REPLACEABLE = (None, "eager", "sdpa", "flex_attention", IMPLEMENTATION, _WITH_EAGER_MASKS)
_UNSUPPORTED = {"indices": "sparse attention", "block_indices": "sparse attention"}
_SINKS = ("s_aux", "sinks")
_IMPLIED = {"sliding_window", "output_attentions"}  # by the mask, or refused in the call
_PROBED_HEADS, _PROBED_LENGTH, _PROBED_TOKENS = 4, 5, 9


def uses_interface(module: nn.Module) -> bool:
    return _interface_caller(module) is not None


def _interface_caller(module: nn.Module) -> Any:
    """The `forward` that looks the attention up, without its decorators. A subclass may wrap it."""
    forwards = (inspect.unwrap(vars(owner)["forward"]) for owner in type(module).__mro__ if "forward" in vars(owner))
    functions = (each for each in forwards if hasattr(each, "__code__"))
    return next((each for each in functions if "ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names), None)


def obstacle(module: nn.Module, owner: PreTrainedModel) -> str | None:
    """Why Tinsmith's attention cannot replace that of a module on the interface, if it cannot."""
    config = getattr(module, "config", None)
    if not isinstance(config, PreTrainedConfig):
        return "it has no configuration of its own"
    current = config._attn_implementation
    if current not in _REPLACEABLE and not current.startswith("flash_attention"):
        return f"it is set to the attention {current!r}, whose maths is not known"
    if getattr(config, "output_attentions", False):
        return "its configuration asks for the attention weights"
    if current == "eager" and any(map(_mixes_padding_in, owner.modules())):
        return "a convolution reads what the eager attention gives to padding; load the model with sdpa"
    forward = _interface_caller(module)
    constants = tree_leaves(forward.__code__.co_consts)
    for keyword, feature in _UNSUPPORTED.items():
        if keyword in constants:
            return f"it uses {feature}"
    if "sdpa" in constants:
        return "it has code of its own for each kind of attention"
    key = (signature(module), _attends_as_usual)
    return None if probing.remembered(key, lambda: _attends_as_usual(module, forward)) else probing.differs(module)


def _attends_as_usual(module: Any, forward: Any) -> bool:
    """Whether the model's eager attention gives what ours does, with each option that its `forward` names."""
    eager = next(
        forward.__globals__[name] for name in forward.__code__.co_names if name.endswith("eager_attention_forward")
    )
    named, noise = tree_leaves(forward.__code__.co_consts), Noise(1)
    taken = {each.name for each in inspect.signature(eager).parameters.values() if each.kind != each.VAR_KEYWORD}
    if taken.intersection(named) - set(inspect.signature(_attend).parameters) - _IMPLIED:
        return False
    if any(name in named for name in _SINKS) and not hasattr(module, "sinks"):  # it makes them anew for each query
        return False
    # The number of heads does not bear on the maths, so long as some share their keys.
    groups = min(getattr(module, "num_key_value_groups", 1), 2)
    has_sinks = isinstance(getattr(module, "sinks", None), Tensor)
    changes = {"num_key_value_groups": groups} | ({"sinks": torch.Size([_PROBED_HEADS])} if has_sinks else {})
    copy, width, length = stand_in(module, changes), getattr(module, "head_dim", 16), _PROBED_LENGTH
    options = {
        "scaling": getattr(module, "scaling", None) or 0.7 * width**-0.5,
        "softcap": getattr(module, "attn_logit_softcapping", None) or getattr(module, "softcap", None),
        "position_bias": noise(1, _PROBED_HEADS, length, length),
    }
    options = {name: value for name, value in options.items() if name in named}
    sinks = {name: copy.sinks for name in _SINKS if name in named and has_sinks}
    mask = _additive(torch.ones(1, 1, length, length, dtype=torch.bool).tril(), torch.float32)

    def calling(attend: Any) -> Any:
        return lambda *inputs, **keywords: attend(copy, *inputs, mask, **keywords, **sinks)[0]

    # Scores of about 1, and then raised by hundreds, where a cap or a clamp shows and the softmax is not yet one-hot.
    unit = (options.get("scaling", width**-0.5) * width**0.5) ** -0.5
    for shift, tolerance in ((0.0, probing.TOLERANCE), ((300 / width**0.5) ** 0.5, 100 * probing.TOLERANCE)):
        query, key, value = (noise(1, _PROBED_HEADS // each, length, width) for each in (1, groups, groups))
        inputs = ((query / (1 + shift) + shift) * unit, (key / (1 + shift) + shift) * unit, value * (1 + 300 * shift))
        if not probing.same_results(calling(eager), calling(_attend), (inputs, options), tolerance):
            return False
    return True


def _mixes_padding_in(module: nn.Module) -> bool:
    """Padding that sees no token gets zeros from us and from sdpa. Most models clear it before they mix along a row."""
    return convolves_tokens(module) and not hasattr(inspect.getmodule(type(module)), "apply_mask_to_padding_states")


def implementation_for(owner: PreTrainedModel) -> str | None:
    """The name of the attention whose masks the model can take. None if a probe shows that it can take neither's."""
    if owner._supports_sdpa:
        return IMPLEMENTATION
    found = probing.remembered((signature(owner, any_layer=True), _taken_by), lambda: _taken_by(owner))
    return _WITH_EAGER_MASKS if found is None else next(iter(found), None)


def _taken_by(owner: PreTrainedModel) -> list[str]:
    """A model that was written for the eager attention may compute with its mask, which is a matrix to add."""
    small, tokens = small_copy(owner), some_tokens(owner, _PROBED_TOKENS).expand(2, -1)
    mask = torch.ones_like(tokens).tril(_PROBED_TOKENS - 2)  # one row is padded

    def output_under(name: str) -> Tensor:
        for module in small.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation_internal = name
        return torch.cat((output_of(small, tokens)[0], output_of(small, tokens, attention_mask=mask)[mask.bool()]))

    expected = output_under("eager")
    outputs = ((name, probing.attempt(output_under, name)) for name in (IMPLEMENTATION, _WITH_EAGER_MASKS))
    return next(([name] for name, found in outputs if found is not None and probing.close(found, expected, 1e-3)), [])


def suits_outer_model(model: PreTrainedModel) -> bool:
    """A composite model may make the masks of its parts, and its own modules may use them too."""
    return model._supports_sdpa and model.config._attn_implementation in _REPLACEABLE


def patch_paged_cache(model: PreTrainedModel) -> None:
    """The paged cache works with transformers' own attention only, so the model uses that while the cache runs."""
    if hasattr(model, "init_continuous_batching"):
        override_methods(model, _own_attention_while_paged)


def _own_attention_while_paged(base: Any) -> dict[str, Any]:
    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != IMPLEMENTATION:
            return base.init_continuous_batching(self, *args, **kwargs)
        self.set_attn_implementation("sdpa" if self._supports_sdpa else "eager")
        try:
            manager = base.init_continuous_batching(self, *args, **kwargs)
        except BaseException:
            self.set_attn_implementation(IMPLEMENTATION)
            raise
        manager._original_attn_impl = IMPLEMENTATION  # which it puts back when it stops
        return manager

    return {"init_continuous_batching": init_continuous_batching}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _check(others)
    queries, keys = query.shape[2], key.shape[2]
    causal, window, padding, segments, bias = False, None, None, None, position_bias
    is_causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if isinstance(attention_mask, CausalMask):
        causal, keys, window = is_causal or attention_mask.overlaid, attention_mask.keys, attention_mask.window
        padding, segments = attention_mask.padding, attention_mask.segments(position_ids, seq_idx)
        if window is not None and not causal:
            bias, window = _two_sided_window(window, query, keys, bias), None
    elif attention_mask is None:
        # As with torch's attention, the queries then start at the first key.
        causal = queries > 1 and is_causal
        keys = min(keys, queries) if causal else keys
    elif _hides_keys_only(attention_mask, keys):
        padding = attention_mask[:, 0, 0]
    else:
        added = _additive(attention_mask, query.dtype)
        bias = added if bias is None else bias + added
    is_dense = isinstance(attention_mask, Tensor) and getattr(module, "is_causal", False)
    if is_dense and seq_idx is not None and seq_idx.shape == (len(query), keys):
        segments = seq_idx
    if cu_seq_lens_q is not None and queries == keys:
        segments = segments_between(cu_seq_lens_q, (len(query), queries), padding)
        if not isinstance(attention_mask, CausalMask):  # a tower may be handed the bounds of the text beside it
            tokens = segments.numel() if padding is None else padding.sum()
            segments = segments * ((cu_seq_lens_q[-1] == segments.numel()) | (cu_seq_lens_q[-1] == tokens))
    if keys < key.shape[2]:
        key, value, bias = key[:, :, :keys], value[:, :, :keys], None if bias is None else bias[..., :keys]
    output = ops.attention(
        query,
        key,
        value,
        causal=causal,
        scale=scaling,
        window=window,
        softcap=softcap,
        key_padding_mask=None if padding is None else padding.to(query.device),
        segment_ids=None if segments is None else segments.to(query.device),
        bias=bias,
        dropout_p=dropout if module.training else 0.0,
        sinks=sinks if s_aux is None else s_aux,
    )
    return output.transpose(1, 2).contiguous(), None


def _attend_as_masked(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    kwargs["is_causal"] = False
    return _attend(*args, **kwargs)


def _check(options: dict[str, Any]) -> None:
    remedy = 'call model.set_attn_implementation("eager")'
    for keyword, feature in _UNSUPPORTED.items():
        if options.get(keyword) is not None:
            raise UsageError(f"Tinsmith's attention has no {feature}, which this model uses", remedy)
    if options.get("output_attentions"):
        warnings.warn(f"Tinsmith's attention never forms the attention weights; to get them, {remedy}", stacklevel=2)


def _hides_keys_only(mask: Tensor, keys: int) -> bool:
    if mask.dtype != torch.bool or mask.dim() != 4:
        return False
    return mask.shape[1] == 1 and mask.shape[3] == keys and (mask.shape[2] == 1 or mask.stride(2) == 0)


def _two_sided_window(window: int, query: Tensor, keys: int, bias: Tensor | None) -> Tensor | None:
    """The bias with a window in it that looks both ways, as flash attention's does."""
    if window >= keys:
        return bias
    positions = torch.arange(keys, device=query.device)
    added = _additive((positions[-query.shape[2] :, None] - positions).abs() < window, query.dtype)[None, None]
    return added if bias is None else bias[..., :keys] + added


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask.logical_not(), -torch.inf)


# Without a mask function under the same name, transformers would drop the padding.
AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
AttentionInterface.register(_WITH_EAGER_MASKS, _attend_as_masked)
AttentionMaskInterface.register(_WITH_EAGER_MASKS, eager_mask)
