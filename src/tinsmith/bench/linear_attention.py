"""The ops of one of Qwen3.5-9B's gated delta layers, forward and backward, beside their peers'."""

import inspect
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith import ops
from tinsmith.bench.harness import Request, Table
from tinsmith.bench.measuring import copy_bytes_per_millisecond
from tinsmith.bench.ops import Op, compare, in_plain_torch, queued_calls

_KEY_HEADS, _HEADS, _WIDTH, _TAPS = 16, 32, 128, 4
_LENGTHS = {"cuda": (2048, 8192), "mps": (2048,), "cpu": (512,)}


def gated_delta(request: Request) -> Iterator[Table]:
    def ours(*inputs: Tensor) -> Tensor:
        return ops.gated_delta(*inputs, scale=_WIDTH**-0.5, norm_eps=1e-6)

    def peer(path: str, *, is_grouped: bool) -> Any:
        def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
            q, k = (x if is_grouped else x.repeat_interleave(_HEADS // _KEY_HEADS, 2) for x in (q, k))
            function = resolve_name(path) if is_grouped else inspect.unwrap(resolve_name(path))
            return function(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)[0]

        return call

    eager = "transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule"
    contenders = {
        "tinsmith": ours,
        "tinsmith, in plain torch": in_plain_torch(ours),
        "transformers": peer(eager, is_grouped=False),
        "fla, in chunks": peer("fla.ops.gated_delta_rule:chunk_gated_delta_rule", is_grouped=True),
    }
    for length in _LENGTHS.get(request.device.type, _LENGTHS["cpu"]):
        heads = [_random(request, 1, length, count, _WIDTH) for count in (_KEY_HEADS, _KEY_HEADS, _HEADS)]
        g, beta = _random(request, 2, 1, length, _HEADS).sigmoid()
        sizes = f"{_KEY_HEADS} + {_HEADS} heads of {_WIDTH}"
        op = Op("The gated delta rule", sizes, contenders, [*heads, -0.1 * g.float(), beta])
        yield compare(request, op, length, calls=queued_calls(request.device))


def causal_conv(request: Request) -> Iterator[Table]:
    def eager(x: Tensor, weight: Tensor) -> Tensor:
        padded = functional.conv1d(x.mT, weight[:, None], padding=_TAPS - 1, groups=len(weight))
        return functional.silu(padded[..., : x.shape[1]]).mT

    contenders = {
        "tinsmith": lambda x, weight: ops.causal_conv(x, weight, activation="silu"),
        "torch's conv1d": eager,
        "fla": lambda x, weight: resolve_name("fla.modules.causal_conv1d:causal_conv1d")(x, weight, activation="silu")[
            0
        ],
    }
    channels, bandwidth = (2 * _KEY_HEADS + _HEADS) * _WIDTH, copy_bytes_per_millisecond(request.device)
    for length in _LENGTHS.get(request.device.type, _LENGTHS["cpu"]):
        inputs = [_random(request, 1, length, channels), _random(request, channels, _TAPS)]
        op = Op("A causal convolution", f"{channels:,} channels", contenders, inputs)
        yield compare(request, op, length, 5 * inputs[0].nbytes / bandwidth, queued_calls(request.device))


def _random(request: Request, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=request.dtype, device=request.device)
