"""The ops that autograd and `torch.compile` see. Each picks the kernel or the portable path when it runs."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.errors import KernelUnavailableError
from tinsmith.native.routing import Route, route
from tinsmith.ops.attention import kernel, portable
from tinsmith.ops.attention.call import Call, empty_gradients, empty_results
from tinsmith.ops.attention.self_test import ATTENTION, variant_of
from tinsmith.ops.registration import register

# A `Call`, then the name of the back end.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? key_mask, Tensor? segments, "
    "Tensor? seed, float scale, float? softcap, SymInt? diagonal, SymInt? window, float dropout, str backend"
)
_TENSOR_FIELDS = 8


def _route(call: Call, backend: str, *, bias_trains: bool) -> Route:
    if backend == "torch" or call.query.numel() == 0 or call.value.numel() == 0:
        return Route.PORTABLE
    unsupported = kernel.unsupported(call, bias_trains=bias_trains)
    if unsupported is None:
        return route(ATTENTION, variant_of(call), call.query.device, backend)
    if backend == "native" and not call.query.is_cpu:  # there, programs rely on `native` taking every call
        raise KernelUnavailableError(f"Tinsmith has no attention kernel for {unsupported}; use the back end 'auto'")
    return Route.PORTABLE


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments[:-1])
    chosen = _route(call, arguments[-1], bias_trains=call.bias is not None and call.bias.requires_grad)
    if chosen is not Route.PORTABLE:
        return kernel.forward(call, emulate=chosen is Route.EMULATED)
    with torch.autocast(call.query.device.type, enabled=False):
        return portable.forward(call)


def _backward(
    grad_output: Tensor, output: Tensor, statistics: Tensor, bias_trains: bool, *arguments: Any
) -> list[Tensor]:
    """The gradients of q, k and v; then of the bias, if it trains; then of the sinks, if there are any."""
    call = Call(*arguments[:-1])
    chosen = _route(call, arguments[-1], bias_trains=bias_trains)
    if chosen is not Route.PORTABLE:
        return kernel.backward(call, grad_output, output, statistics, emulate=chosen is Route.EMULATED)
    with torch.autocast(call.query.device.type, enabled=False):
        return portable.backward(call, grad_output, output, statistics, bias_trains=bias_trains)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    return empty_results(Call(*arguments[:-1]))


def _fake_backward(_grad: Tensor, _output: Tensor, _rows: Tensor, bias_trains: bool, *arguments: Any) -> list[Tensor]:
    call = Call(*arguments[:-1])
    others = (call.bias if bias_trains else None, call.sinks)
    return empty_gradients(call) + [each.new_empty(each.shape) for each in others if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_FIELDS])
    ctx.scalars = inputs[_TENSOR_FIELDS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or the statistics would get a tensor of zeros


def _autograd(ctx: Any, grad_output: Tensor | None, _: None) -> list[Tensor | None]:
    if grad_output is None:
        return []
    output, statistics, *tensors = ctx.saved_tensors
    bias_trains, sinks_train = ctx.needs_input_grad[3:5]
    found = backward(grad_output, output, statistics, bias_trains, *tensors, *ctx.scalars)
    return [*found[:3], found[3] if bias_trains else None, found[-1] if sinks_train else None]


forward = register("attention", _forward, _fake, _autograd, _save, f"({_ARGUMENTS}) -> (Tensor, Tensor)")
backward = register(
    "attention_backward",
    _backward,
    _fake_backward,
    schema=f"(Tensor grad_output, Tensor output, Tensor statistics, bool bias_trains, {_ARGUMENTS}) -> Tensor[]",
)
