"""Attention, through transformers' own interface for it."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from tinsmith import ops
from tinsmith.errors import UsageError
from tinsmith.models.patching.masks import CausalMask, make_mask, segments_between
from tinsmith.nn.instances import override_methods

IMPLEMENTATION = "tinsmith"
# For models that know only the eager attention's masks: dense, added to the scores, and hiding nothing if absent.
WITH_EAGER_MASKS = "tinsmith_additive"
UNSUPPORTED = {"indices": "sparse attention", "block_indices": "sparse attention"}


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


def attend(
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
    shared_prompts: tuple[Tensor, Tensor | None, Tensor] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Has the signature of transformers' attention functions, and returns [batch, length, heads, width] likewise."""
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
        added = additive(attention_mask, query.dtype)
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
    if shared_prompts is not None:  # see packing.SharedPrompts
        if not (isinstance(attention_mask, CausalMask) and causal and bias is None and padding is None):
            raise NotImplementedError("prompts are shared only under a causal mask")
        spread, segments, gather = shared_prompts
        query, key, value = (_picked(each.transpose(1, 2), spread).transpose(1, 2) for each in (query, key, value))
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
    output = output.transpose(1, 2)
    return output.contiguous() if shared_prompts is None else _picked(output, gather[None]), None


def _picked(heads: Tensor, places: Tensor) -> Tensor:
    """Of [rows, length, heads, width]. No token gets more than two gradients, so their order changes no sum."""
    return heads.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, *heads.shape[2:])


def _attend_as_masked(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    kwargs["is_causal"] = False
    return attend(*args, **kwargs)


def _check(options: dict[str, Any]) -> None:
    remedy = 'call model.set_attn_implementation("eager")'
    for keyword, feature in UNSUPPORTED.items():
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
    added = additive((positions[-query.shape[2] :, None] - positions).abs() < window, query.dtype)[None, None]
    return added if bias is None else bias[..., :keys] + added


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask.logical_not(), -torch.inf)


# Without a mask function under the same name, transformers would drop the padding.
AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
AttentionInterface.register(WITH_EAGER_MASKS, _attend_as_masked)
AttentionMaskInterface.register(WITH_EAGER_MASKS, eager_mask)
