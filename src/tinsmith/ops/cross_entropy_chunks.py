"""Private: the loss and its gradients, a chunk of tokens at a time, around torch's matmul."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.watchdog import end_command_buffer
from tinsmith.ops.kernel import Kernel, Random
from tinsmith.ops.rows import blocks, wide_dtype

# Every chunk reads and writes the head's whole fp32 gradient, so chunks must be long for the matmuls to dominate.
_MOST_TOKENS = 2048
_LOGIT_BYTES = {"cuda": 1 << 29}
_OTHER_LOGIT_BYTES = 1 << 28
# MPS keeps a compiled graph for every shape that it meets. So the last chunk is padded: to a power of two between
# these, or to a multiple of the second. On a CPU, to a multiple of the first.
_LEAST_TOKENS = 16
_TOKEN_STEP = 128


class Options(NamedTuple):
    dtype: torch.dtype  # of the matmuls
    ignore_index: int
    softcap: float  # 0 for none
    logit_scale: float
    backend: str


def headroom(dtype: torch.dtype) -> float:
    """What gradients are multiplied by while the loss's own gradient is unknown.

    A `GradScaler`'s factor comes only in the backward pass, too late for a rare token's probability in fp16.
    """
    return 1024.0 if dtype == torch.float16 else 1.0


def allocate(hidden: Tensor, weight: Tensor, wanted: list[bool], dtype: torch.dtype) -> list[Tensor]:
    """Space for each token's loss, and for the gradients of hidden, weight and bias; one not wanted is empty."""
    shapes = (hidden.shape[:1], hidden.shape, weight.shape, weight.shape[:1])
    # A CPU's matmul comes rounded to bf16, so a wider copy of a single one would hold nothing more.
    narrow = hidden.is_cpu and dtype == weight.dtype == torch.bfloat16 and hidden.shape[0] <= _longest(weight, "cpu")
    wide = wide_dtype(dtype)
    dtypes = (wide, wide, dtype if narrow else wide, wide)
    results = zip(shapes, (True, *wanted), dtypes, strict=True)
    return [hidden.new_empty(shape if needed else (0,), dtype=own) for shape, needed, own in results]


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    grad_losses: Tensor | None,
    wanted: list[bool],
    options: Options,
) -> list[Tensor]:
    """Fills what `allocate` gives."""
    results = losses, hidden_sum, weight_sum, bias_sum = allocate(hidden, weight, wanted, options.dtype)
    if len(hidden) == 0:
        return [result.zero_() for result in results]
    weight = weight.to(options.dtype)
    bias = None if bias is None else bias.to(losses.dtype).contiguous()
    kernel = CROSS_ENTROPY.select(weight.dtype, weight.device, options.backend)
    chunks = list(_chunks(len(hidden), weight, weight.device.type))
    buffer = weight.new_empty(chunks[0][1], len(weight))
    padded = chunks[-1][0].start + chunks[-1][1]
    target = _padded(target, padded, options.ignore_index)
    grad_losses = (
        losses.new_full((padded,), headroom(options.dtype)) if grad_losses is None else _padded(grad_losses, padded, 0)
    )
    scores = losses.new_empty(padded)
    scalars = options.ignore_index, options.softcap, options.logit_scale, any(wanted)
    for tokens, size in chunks:
        count, first, rows = tokens.stop - tokens.start, tokens.start == 0, slice(tokens.start, tokens.start + size)
        inputs = hidden[tokens].to(options.dtype)
        inputs = inputs.contiguous() if count == size else _padded(inputs, size, 0)
        logits = torch.mm(inputs, weight.t(), out=buffer[:size])
        kernel(logits, bias, target[rows], grad_losses[rows], scores[rows], *scalars)
        if wanted[0]:
            hidden_sum[tokens] = _matmul(logits, weight)[:count]
        if wanted[1]:
            _add_matmul(weight_sum, logits.t(), inputs, first)
        if wanted[2]:
            _add_matmul(bias_sum.unsqueeze(1), logits.t(), inputs.new_ones(size, 1), first)
        if len(chunks) > 1:
            end_command_buffer(hidden.device)
    losses.copy_(scores[: len(hidden)])
    return results


def logit_bytes(tokens: int, weight: Tensor, device_type: str) -> int:
    """The memory that `linear_cross_entropy` takes for one chunk's logits, with this head."""
    _, size = next(_chunks(tokens, weight, device_type), (None, 0))
    return size * len(weight) * weight.element_size()


def _longest(weight: Tensor, device_type: str) -> int:
    """The most tokens in a chunk."""
    fitting = _LOGIT_BYTES.get(device_type, _OTHER_LOGIT_BYTES) // (len(weight) * weight.element_size())
    return min(_MOST_TOKENS, max(_LEAST_TOKENS, (1 << fitting.bit_length()) // 2))


def _chunks(tokens: int, weight: Tensor, device_type: str) -> Iterator[tuple[slice, int]]:
    """Each chunk's tokens, and how many it is padded to."""
    longest = _longest(weight, device_type)
    for start in range(0, tokens, longest):
        count = min(longest, tokens - start)
        yield slice(start, start + count), min(longest, _rounded_up(count, device_type))


def _rounded_up(count: int, device_type: str) -> int:
    step = _LEAST_TOKENS if device_type == "cpu" else _TOKEN_STEP
    if count > step:
        return -(-count // step) * step
    return max(_LEAST_TOKENS, 1 << (count - 1).bit_length())


def _padded(tensor: Tensor, size: int, value: int) -> Tensor:
    padded = tensor.new_full((size, *tensor.shape[1:]), value)
    padded[: len(tensor)] = tensor
    return padded


def _has_wide_matmul(factor: Tensor) -> bool:
    """Whether torch can multiply such 16-bit matrices into an fp32 one."""
    if not factor.is_cuda or factor.element_size() != 2 or torch.version.hip is not None:
        return False
    return torch.cuda.get_device_capability(factor.device) >= (8, 0)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """In fp32 where that is free, which saves the gradient a rounding."""
    return torch.mm(left, right, torch.float32) if _has_wide_matmul(left) else torch.mm(left, right)


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total += left @ right`, where the total may be fp32 whatever the factors are, and is unset at `first`."""
    if left.dtype == total.dtype and first:
        torch.mm(left, right, out=total)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _has_wide_matmul(left):
        torch.addmm(total, left, right, total.dtype, beta=0 if first else 1, out=total)
    else:
        # One chunk's matmul may be rounded to bf16, since those errors do not pile up. In fp16 it could overflow.
        dtype = left.dtype if left.dtype == torch.bfloat16 else total.dtype
        right = right.to(dtype)
        for rows in blocks(len(total), max(right.shape)):
            part = torch.mm(left[rows].to(dtype), right).to(total.dtype)
            if first:
                total[rows] = part
            else:
                total[rows].add_(part)


def _portable(logits: Tensor, bias: Tensor | None, target: Tensor, grads: Tensor, losses: Tensor, *rest: Any) -> None:
    """Writes each row's loss. `backward` overwrites the row with its gradient times `grads`, short of `logit_scale`."""
    ignore_index, softcap, logit_scale, backward = rest
    vocab = torch.arange(logits.shape[1], device=logits.device)
    for rows in blocks(*logits.shape):
        values = logits[rows].to(losses.dtype)
        values = (values if bias is None else values + bias) * logit_scale
        if softcap:
            values = torch.tanh(values / softcap) * softcap
        labels = target[rows, None]
        ignored, stray = labels == ignore_index, (labels < 0) | (labels >= len(vocab))
        logs = values.log_softmax(1)
        loss = -logs.gather(1, labels.clamp(0, len(vocab) - 1))
        losses[rows] = loss.masked_fill(stray, torch.nan).masked_fill(ignored, 0)[:, 0]
        if backward:
            slopes = (logs.exp() - (vocab == labels).to(logs.dtype)) * grads[rows, None]
            if softcap:
                slopes *= 1 - (values / softcap).square()
            logits[rows] = slopes.masked_fill(ignored, 0)


def _cases(random: Random, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for vocab_size, softcap in ((2312, 0.0), (2101, 3.0)):
        logits, grad_losses = random(dtype, 4, vocab_size, deviation=2.0), random(torch.float32, 4)
        bias, losses = random(torch.float32, vocab_size) if softcap else None, random(torch.float32, 4)
        target = torch.tensor([vocab_size - 1, -100, 700, 2**32 + 5], dtype=torch.int64, device=random.device)
        yield logits, bias, target, grad_losses, losses, -100, softcap, math.sqrt(2), True


CROSS_ENTROPY = Kernel("cross_entropy", KERNEL_DTYPES, _portable, _cases)
