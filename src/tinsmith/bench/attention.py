"""Attention in bf16, forward and backward, beside torch's fused kernels and stored scores; and one decoding step."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinsmith.backends import use_backend
from tinsmith.bench.harness import Request, Row, Table, check_close
from tinsmith.bench.measuring import copy_bytes_per_millisecond, median_milliseconds, peaks
from tinsmith.devices import usable_memory
from tinsmith.ops import attention
from tinsmith.ops.attention import kernel
from tinsmith.ops.attention.delegation import torch_attention
from tinsmith.sizes import GIB

_BYTES_PER_SCORE = 17  # where they are stored, at the peak of the backward pass
_CHECKED_QUERIES = 16
_TOLERANCE = 0.03
_BURST_MILLISECONDS = 25
_MOST_BURST_STEPS = 10


@dataclass(frozen=True)
class _Workload:
    name: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    causal: bool = False
    sample: int | None = None  # the length of each packed sample


_LARGE = (
    _Workload("Llama at 8,192 tokens", 1, 32, 32, 8192, 8192, 128, causal=True),
    _Workload("Llama at 2,048 tokens", 4, 32, 32, 2048, 2048, 64, causal=True),
    _Workload("Stable Diffusion 2.1 at 768 px", 4, 5, 5, 9216, 9216, 64),
    _Workload("packed samples of 500 tokens", 1, 32, 8, 8192, 8192, 128, causal=True, sample=500),
    _Workload("one decoding step", 8, 32, 8, 1, 32768, 128),
)
_SMALL = (
    _Workload("Llama at 2,048 tokens", 1, 8, 8, 2048, 2048, 64, causal=True),
    _Workload("packed samples of 500 tokens", 1, 8, 2, 2048, 2048, 64, causal=True, sample=500),
    _Workload("one decoding step", 1, 32, 8, 1, 8192, 128),
)


class _Contender(NamedTuple):
    devices: tuple[str, ...]
    backend: str | None = None  # Tinsmith's; without one, torch's function is called
    setting: Callable[[], Any] = contextlib.nullcontext


_ALL = ("cpu", "cuda", "mps")
_CONTENDERS = {
    "tinsmith": _Contender(_ALL, "auto"),
    "tinsmith's kernel": _Contender(("cpu", "cuda"), "native"),
    "tinsmith's kernel, Metal's sizes": _Contender(("cuda",), "native", kernel.as_on_metal),
    "tinsmith's portable path": _Contender(_ALL, "torch"),
    "torch's choice": _Contender(_ALL),
    "FlashAttention-2": _Contender(("cuda",), setting=lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)),
    "cuDNN": _Contender(("cuda",), setting=lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION)),
    "stored scores": _Contender(_ALL, setting=lambda: sdpa_kernel(SDPBackend.MATH)),
}


def run(request: Request) -> Iterator[Table]:
    device = request.device
    contenders = {name: each for name, each in _CONTENDERS.items() if device.type in each.devices}
    for workload in _LARGE if device.type == "cuda" and usable_memory(device) >= 8 * GIB else _SMALL:
        rows = request.rows(functools.partial(_measure, request, workload), contenders)
        if workload.queries == 1:
            cache_bytes = 4 * workload.batch * workload.key_heads * workload.keys * workload.width
            floor = cache_bytes / copy_bytes_per_millisecond(device)
            rows = [replace(row, floor_milliseconds=floor) for row in rows]
        title = f"Attention, {'forward and backward' if workload.queries > 1 else 'forward'}, bf16, {workload.name}"
        sizes = f"batch {workload.batch}, {workload.heads} heads on {workload.key_heads}, {workload.keys:,} keys"
        yield Table(f"{title}: {sizes}, width {workload.width}", rows, workload.name)


def _measure(request: Request, workload: _Workload, contender: _Contender) -> Row:
    device = request.device
    if contender is _CONTENDERS["stored scores"]:
        request.require_memory(workload.batch * workload.heads * workload.queries * workload.keys * _BYTES_PER_SCORE)
    training = workload.queries > 1
    query_shape = (workload.batch, workload.heads, workload.queries, workload.width)
    key_shape = (workload.batch, workload.key_heads, workload.keys, workload.width)
    shapes = (query_shape, key_shape, key_shape, query_shape)
    *inputs, grad_output = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    attend = _function(contender, workload, device)

    def step() -> tuple[Tensor, ...]:
        output = attend(*(tensor.requires_grad_(training) for tensor in inputs))
        return output, *(torch.autograd.grad(output, inputs, grad_output) if training else ())

    with use_backend(contender.backend or "auto"), contender.setting(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # torch explains at length why a kernel declines
        _check_output(step()[0], inputs, workload)
        alone = median_milliseconds(step, device)
        count = min(int(_BURST_MILLISECONDS / alone), _MOST_BURST_STEPS)
        milliseconds = median_milliseconds(step, device, count) if count > 1 else alone
        with peaks(device) as peak:
            step()
        # The rise includes the output and the gradients.
        return Row(milliseconds=milliseconds, extra_bytes=peak.rise, figures={"ms alone": alone})


def _function(contender: _Contender, workload: _Workload, device: torch.device) -> Callable[..., Tensor]:
    ids = None if workload.sample is None else torch.arange(workload.keys, device=device)[None] // workload.sample
    if contender.backend is not None:
        return functools.partial(attention, causal=workload.causal, segment_ids=ids)
    grouped = workload.heads != workload.key_heads
    if ids is None:
        return functools.partial(torch_attention, is_causal=workload.causal, enable_gqa=grouped)
    if contender is _CONTENDERS["FlashAttention-2"]:  # which takes no mask, but where each sample starts
        starts = torch.tensor([*range(0, workload.keys, workload.sample or 1), workload.keys], device=device).int()
        return functools.partial(_flash_attention_of_samples, starts, workload.sample)
    return functools.partial(torch_attention, attn_mask=(ids == ids.t()).tril(), enable_gqa=grouped)


def _flash_attention_of_samples(starts: Tensor, longest: int | None, *inputs: Tensor) -> Tensor:
    tokens = (each.squeeze(0).transpose(0, 1) for each in inputs)
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *tokens, starts, starts, longest, longest, 0.0, True, False
    )[0]
    return output.transpose(0, 1).unsqueeze(0)


def _check_output(output: Tensor, inputs: list[Tensor], workload: _Workload) -> None:
    """That of the last queries of the last head, against stored scores in float32."""
    got, query, key, value = (tensor.detach()[-1, -1].float().cpu() for tensor in (output, *inputs))
    keys = torch.arange(workload.keys)
    own = keys[-min(_CHECKED_QUERIES, workload.queries) :, None]
    scores = query[-len(own) :] @ key.t() * workload.width**-0.5
    if workload.causal:
        scores[keys > own] = -torch.inf
    if workload.sample is not None:
        scores[keys // workload.sample != own // workload.sample] = -torch.inf
    check_close(got[-len(own) :], scores.softmax(1) @ value, _TOLERANCE)
