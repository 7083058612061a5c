"""torch's own fused kernels, for the calls that they compute exactly and in linear memory."""

import functools

import torch
from torch import Tensor
from torch.backends import cuda

from tinsmith import devices
from tinsmith.ops.attention import kernel, mps_forward
from tinsmith.ops.attention.call import Call, without_padding

# By this name it stays torch's under `replace_sdpa`.
torch_attention = torch._C._nn.scaled_dot_product_attention
# Up to here torch's CPU kernel spends most of its time on starting small matmuls. Beyond, it may have matrix units.
_MOST_SHORT_KEYS = 256


def suits(call: Call, backend: str) -> bool:
    query, key, value = call.query, call.key, call.value
    if call.softcap is not None or call.window is not None or call.segments is not None or call.sinks is not None:
        return False
    # torch aligns the first query with the first key, and scales after it has masked.
    if (call.diagonal is not None and call.diagonal != 0) or call.scale <= 0:
        return False
    if query.numel() == 0 or value.numel() == 0:
        return False
    if query.is_mps:
        return backend == "auto" and mps_forward.suits(call)
    if query.device.type == "cpu":
        return backend in ("auto", "native") and _suits_cpu(call) and not _prefers_our_cpu_kernel(call, backend)
    if query.device.type != "cuda" or backend != "auto" or call.bias is not None or call.key_mask is not None:
        return False
    if not (_is_aligned(query) and _is_aligned(key) and _is_aligned(value)):
        return False
    return call.dropout < 1 and (_suits_flash(call) or cuda.can_use_efficient_attention(_parameters(call)))


def _parameters(call: Call) -> cuda.SDPAParams:
    causal = call.diagonal is not None
    return cuda.SDPAParams(call.query, call.key, call.value, None, call.dropout, causal, _is_grouped(call))


def _suits_flash(call: Call) -> bool:
    return call.query.shape[3] % 8 == 0 and cuda.can_use_flash_attention(_parameters(call))


def _is_aligned(heads: Tensor) -> bool:
    """torch's CUDA kernels read 16 bytes at a time, but its choice among them does not ask whether they can."""
    offset = 0 if torch.compiler.is_compiling() else heads.storage_offset()
    return all(step * heads.element_size() % 16 == 0 for step in (offset, *heads.stride()[:3]))


def _is_grouped(call: Call) -> bool:
    # Only a branch makes the compiler of torch 2.11 turn a symbolic comparison into a bool.
    return True if call.query.shape[1] != call.key.shape[1] else False  # noqa: SIM210


def _prefers_our_cpu_kernel(call: Call, backend: str) -> bool:
    if torch.compiler.is_compiling() or type(call.query) is not Tensor or torch._C._are_functorch_transforms_active():
        return False
    is_short = call.query.shape[2] > 1 and call.key.shape[2] <= _MOST_SHORT_KEYS and call.bias is None
    is_wanted = is_short or backend == "native" or _emulates_matmuls(call.query)
    return is_wanted and kernel.unsupported(call, bias_trains=False) is None


def _emulates_matmuls(query: Tensor) -> bool:
    """torch then takes up to ten times as long as our kernel, which widens its tiles; but not for one bf16 query."""
    if query.dtype == torch.float16:
        return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return query.dtype == torch.bfloat16 and query.shape[2] > 1 and not devices.has_fast_bf16(query.device)


def _suits_cpu(call: Call) -> bool:
    if call.key_mask is not None and call.diagonal is not None:
        return False
    if call.bias is not None:
        # torch would widen a boolean mask, or a sum of two masks, to the size of the scores.
        plain = call.bias.dtype == call.query.dtype and not call.bias.requires_grad and call.bias.stride(3) == 1
        if not plain or call.key_mask is not None or call.diagonal is not None:
            return False
    return (
        not call.dropout
        and call.query.shape[3] == call.value.shape[3]
        and all(tensor.stride(3) == 1 for tensor in (call.query, call.key, call.value))
        and (torch.compiler.is_compiling() or cuda.flash_sdp_enabled())  # the CPU's kernel obeys this switch too
    )


def attend(call: Call) -> Tensor:
    if call.query.is_mps:
        return mps_forward.attend(call)
    query, key, value = without_padding(call)
    mask = call.bias if call.key_mask is None else call.key_mask[:, None, None, :]
    grouped = _is_grouped(call)
    causal = call.diagonal is not None
    if query.is_cpu and query.shape[2] == 1 and grouped and not causal and call.bias is None:
        # As so many queries of one head, a group reads its keys once.
        stacked = query.reshape(query.shape[0], key.shape[1], -1, query.shape[3])
        return torch_attention(stacked, key, value, mask, scale=call.scale).reshape(query.shape)
    if query.is_cuda and query.shape[2] == 1 and _suits_flash(call):
        # torch would pick cuDNN, which plans anew for each length of the cache: hundreds of times a step's own cost.
        return torch._scaled_dot_product_flash_attention(query, key, value, call.dropout, causal, scale=call.scale)[0]
    output = torch_attention(query, key, value, mask, call.dropout, causal, scale=call.scale, enable_gqa=grouped)
    if output.is_cuda and output.requires_grad and not torch.compiler.is_compiling():
        # torch reuses a backward plan of cuDNN whatever the gradient's strides, and then reads the wrong memory.
        output.register_hook(functools.partial(_with_strides, output.stride()))
    return output


def _with_strides(strides: tuple[int, ...], grad: Tensor | None) -> Tensor | None:
    if grad is None or all(size == 1 or a == b for size, a, b in zip(grad.shape, grad.stride(), strides, strict=True)):
        return None
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)
