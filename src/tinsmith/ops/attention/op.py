"""The ops that autograd and `torch.compile` see. Each picks the kernel or the portable path when it runs."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.errors import KernelUnavailableError
from tinsmith.native.routing import Route, route
from tinsmith.ops.attention import kernel, portable
from tinsmith.ops.attention.call import TENSOR_FIELDS, Call, empty_gradients, empty_results
from tinsmith.ops.attention.self_test import ATTENTION, variant_of
from tinsmith.ops.registration import register

# A `Call`, then the name of the back end.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? key_mask, Tensor? segments, Tensor? seed, "
    "float scale, float? softcap, SymInt? diagonal, SymInt? window, float dropout, str backend"
)


def _route(call: Call, backend: str, *, to_bias: bool) -> Route:
    if backend == "torch" or call.query.numel() == 0 or call.value.numel() == 0:
        return Route.PORTABLE
    obstacle = kernel.obstacle(call, to_bias=to_bias)
    if obstacle is None:
        return route(ATTENTION, variant_of(call), call.query.device, backend)
    if backend == "native" and not call.query.is_cpu:  # there, programs rely on `native` taking every call
        raise KernelUnavailableError(f"Tinsmith has no attention kernel for {obstacle}; use the back end 'auto'")
    return Route.PORTABLE


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments[:-1])
    chosen = _route(call, arguments[-1], to_bias=call.bias is not None and call.bias.requires_grad)
    if chosen is not Route.PORTABLE:
        return kernel.forward(call, emulate=chosen is Route.EMULATED)
    with torch.autocast(call.query.device.type, enabled=False):
        return portable.forward(call)


def _backward(upstream: Tensor, output: Tensor, statistics: Tensor, to_bias: bool, *arguments: Any) -> list[Tensor]:
    call = Call(*arguments[:-1])
    chosen = _route(call, arguments[-1], to_bias=to_bias)
    if chosen is not Route.PORTABLE:
        return kernel.backward(call, upstream, output, statistics, emulate=chosen is Route.EMULATED)
    with torch.autocast(call.query.device.type, enabled=False):
        return portable.backward(call, upstream, output, statistics, to_bias=to_bias)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return empty_results(Call(*arguments[:-1]))


def _fake_backward(_upstream: Tensor, _output: Tensor, _rows: Tensor, to_bias: bool, *arguments: Any) -> list[Tensor]:
    call = Call(*arguments[:-1])
    return empty_gradients(call) + ([call.bias.new_empty(call.bias.shape)] if to_bias and call.bias is not None else [])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSOR_FIELDS])
    ctx.scalars = inputs[TENSOR_FIELDS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or the statistics would get a tensor of zeros


def _differentiate(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    output, statistics, *tensors = ctx.saved_tensors
    to_bias = ctx.needs_input_grad[3]
    gradients = [] if upstream is None else backward(upstream, output, statistics, to_bias, *tensors, *ctx.scalars)
    return (*gradients, *[None] * (len(tensors) + len(ctx.scalars) - len(gradients)))


forward = register("attention", _forward, _fake_forward, _save, _differentiate, f"({_ARGUMENTS}) -> (Tensor, Tensor)")
backward = register(
    "attention_backward",
    _backward,
    _fake_backward,
    schema=f"(Tensor upstream, Tensor output, Tensor statistics, bool to_bias, {_ARGUMENTS}) -> Tensor[]",
)
