"""The verdict on `scaled_dot_product_attention`, for which MPS chooses other kernels than the CPU does."""

import functools
import re
from collections.abc import Iterator

import torch

from tinsmith import split_k
from tinsmith.audit import installed, kernels, rules
from tinsmith.audit.report import Problem

# A cached decoding step has this many queries at most. Its scores grow with the length, not with the square.
_DECODING_QUERIES = 8
_PREFILL_HEADER = "torch/include/ATen/native/mps/kernels/PrefillAttention.h"
_PREFILL_WIDTH = re.compile(r"instantiate_attn\([\s\\]*iname,[\s\\]*itype,(?:[\s\\]*\d+,){2}[\s\\]*(\d+),")
_BACKWARDS = (
    "aten::_scaled_dot_product_efficient_attention_backward",
    "aten::_scaled_dot_product_flash_attention_backward",
)
_SHORTER = "keep batch x heads x length^2 small, or checkpoint each layer so that one layer's scores live at a time"
_REPLACE = f"Call `tinsmith.replace_sdpa()`, or {_SHORTER}."


def problems(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    *_: object,
    **__: object,
) -> Iterator[Problem]:
    """Takes the arguments of torch's function."""
    operands = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    yield from rules.missing_dtype(operands)
    if query.is_nested or min(query.dim(), key.dim()) < 2:
        return
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    if dropout_p and not training and not _has_newer_kernels():
        yield Problem(
            "arguments",
            f"Where no gradient is needed, {installed.VERSION} refuses or ignores attention dropout on MPS.",
            "Pass dropout_p=0.0 for frozen layers and under no_grad; `module.eval()` does so for most models.",
        )
        return
    unfused = _why_unfused(query, value, dropout_p, training=training)
    if unfused is None or query.shape[-2] <= _DECODING_QUERIES:
        return
    reason, remedy = unfused
    # The output sums over the keys, and their gradients over the queries.
    if (terms := max(key.shape[-2], query.shape[-2] * training)) >= split_k.LONG_SUM:
        yield rules.long_sum(terms, "Call `tinsmith.replace_sdpa()`, or use shorter sequences.")
    shape = [*query.shape[:-1], key.shape[-2]]
    yield Problem("stored-scores", f"MPS would store all {shape} attention scores: {reason}.", remedy)
    # torch's unfused attention computes 16-bit scores in float32.
    yield from rules.too_large_shape(shape, torch.float32)


def _why_unfused(query: torch.Tensor, value: torch.Tensor, dropout: float, *, training: bool) -> tuple[str, str] | None:
    if dropout and "dropout" not in _prefill_source():
        return "its fused kernels have no dropout", f"Set the attention dropout to 0, or {_SHORTER}."
    if training:
        return f"{installed.VERSION} has no fused attention backward there", _REPLACE
    if _has_newer_kernels():
        if not (torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()):
            return "its fused kernels are switched off", f"Let `sdpa_kernel` allow them, or {_SHORTER}."
        if query.dim() == 2:
            return "its fused kernels need a dimension for the heads", "Pass [batch, heads, length, width] tensors."
        return None
    width = query.shape[-1]
    if width != value.shape[-1] or width not in _prefill_widths():
        return f"{installed.VERSION} has no fused kernel there for heads of width {width}", _REPLACE
    return None


def _has_newer_kernels() -> bool:
    """Those that pad every head width, and obey `sdpa_kernel`.

    A backward op came with them, but no Metal kernel for it: it is plain matmuls over all the scores.
    """
    return any(map(kernels.has_mps_kernel, _BACKWARDS))


@functools.cache
def _prefill_source() -> str:
    return installed.read(_PREFILL_HEADER)


@functools.cache
def _prefill_widths() -> frozenset[int]:
    return frozenset(map(int, _PREFILL_WIDTH.findall(_prefill_source())))
