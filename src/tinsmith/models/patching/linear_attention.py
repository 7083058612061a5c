"""Layers that mix tokens without a softmax: the gated delta rule, and short convolutions.

Their `forward` calls functions of its source file, which transformers offers for other libraries to replace. So a
patched layer runs its own `forward` with those names bound to ours (see `with_globals`), and it is the functions that
are probed. A layer that also calls one that we lack, such as Mamba's scan, is left whole: it could not be told where
samples start.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from tinsmith import ops
from tinsmith.models.patching import probing
from tinsmith.models.patching.stand_ins import Noise, functions_in
from tinsmith.nn.instances import has_overrides, override_methods, runs_its_class_forward, with_globals

KIND = "linear_attention"
READS_SEQ_IDX = True

_NORM_EPS = 1e-6
_CACHED_CONV = "causal_conv1d_forward"  # it keeps the cache, and calls the two functions below


def is_candidate(module: nn.Module) -> bool:
    return any(name in _OURS or name == _CACHED_CONV for name in _replaceable(type(module).forward))


def fuse(module: nn.Module) -> str | None:
    """Returns why not, if the module is left as it was."""
    if has_overrides(module, _fused):
        return None
    if not runs_its_class_forward(module):
        return probing.REPLACED
    called = _replaceable(type(module).forward)
    called |= _replaceable(called.pop(_CACHED_CONV, None))
    for name, own in called.items():
        if name not in _OURS:
            return f"it calls {name}, for which Tinsmith has no kernel"
        key = (KIND, name, own, functions_in(own.__globals__))
        if not probing.remembered(key, functools.partial(_agrees, own, *_OURS[name])):
            return f"a probe of {name} does not give the fused op's results"
    override_methods(module, _fused)
    return None


def _bare(function: Any) -> Any:
    """Under its decorators. That of the `kernels` package makes it a module, which has it in a closure."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return inspect.unwrap(function)


def _replaceable(caller: Any) -> dict[str, Any]:
    """The decorated functions of its own source file that `caller` names, as they are in plain torch."""
    if not inspect.isfunction(caller := _bare(caller)):
        return {}
    scope = caller.__globals__
    named = {name: _bare(scope[name]) for name in caller.__code__.co_names if callable(scope.get(name))}
    is_local = {name: getattr(each, "__module__", None) == caller.__module__ for name, each in named.items()}
    known = {*_OURS, _CACHED_CONV}
    return {name: each for name, each in named.items() if name in known or (is_local[name] and each is not scope[name])}


def _fused(base: Any) -> dict[str, Any]:
    replacements: dict[str, Any] = {name: ours for name, (ours, _) in _OURS.items()}
    if cached_conv := _replaceable(base.forward).get(_CACHED_CONV):
        replacements[_CACHED_CONV] = with_globals(cached_conv, replacements)
    return {"forward": with_globals(base.forward, replacements)}


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    length = value.shape[1]
    output, state = ops.gated_delta(
        query.to(value.dtype),
        key.to(value.dtype),
        value,
        g,
        beta,
        # Where the cache may be rolled back, the last tokens come in calls of their own.
        segment_ids=seq_idx if seq_idx is None or seq_idx.shape[1] == length else seq_idx[:, :length],
        scale=key.shape[3] ** -0.5,
        norm_eps=_NORM_EPS if use_qk_l2norm_in_kernel else None,
        state=initial_state,
        return_state=True,
    )
    return output, state if output_final_state else None


def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """`hidden_states` is [batch, channels, length], and may begin with what the cache has put before the tokens."""
    x, length = hidden_states.mT, hidden_states.shape[2]
    if seq_idx is not None and seq_idx.shape[1] < length:
        seq_idx = torch.cat([seq_idx[:, :1].expand(-1, length - seq_idx.shape[1]), seq_idx], 1)
    if dilation == 1:
        return _activated(x, weight, bias, activation, segment_ids=seq_idx).mT

    def dealt(tokens: Tensor) -> Tensor:
        """Every `dilation`-th token makes a row of its own."""
        padded = functional.pad(tokens, (0, 0, 0, -length % dilation))
        return torch.unflatten(padded, 1, (-1, dilation)).transpose(1, 2).flatten(0, 1)

    segments = None if seq_idx is None else dealt(seq_idx[..., None])[..., 0]
    rows = _activated(dealt(x), weight, bias, activation, segment_ids=segments)
    return torch.unflatten(rows, 0, (-1, dilation)).transpose(1, 2).flatten(1, 2)[:, :length].mT


def _convolve_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and conv_state.dtype == hidden_states.dtype:
        return _activated(hidden_states.mT, weight, bias, activation, state=conv_state).mT
    joined, length = torch.cat([conv_state, hidden_states], 2), hidden_states.shape[2]
    conv_state.copy_(joined[..., length:])
    return _convolve(joined, weight, bias, activation)[..., -length:].to(hidden_states.dtype)


def _activated(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **options: Any) -> Tensor:
    is_silu = activation in ("silu", "swish")
    output = ops.causal_conv(x, weight, bias, activation="silu" if is_silu else None, **options)
    return output if is_silu or activation is None else ACT2FN[activation](output)


_Calls = Callable[[Noise, inspect.Signature], Iterator[probing.Call]]


def _agrees(own: Any, ours: Any, calls: _Calls) -> bool:
    """A parameter that we do not know could change the maths in a call that the probe never makes."""
    theirs, known = inspect.signature(own), inspect.signature(ours).parameters
    if any(each.name not in known and each.kind != each.VAR_KEYWORD for each in theirs.parameters.values()):
        return False
    return all(probing.same_results(own, ours, call) for call in calls(Noise(1), theirs))


def _delta_calls(noise: Noise, signature: inspect.Signature) -> Iterator[probing.Call]:
    length = 70 if "chunk_size" in signature.parameters else 3
    for scale in probing.SCALES:
        heads = tuple(noise(1, length, 2, width, scale=scale) for width in (8, 8, 4))
        gates = {"g": -noise(1, length, 2).exp() / 8, "beta": 2 * noise(1, length, 2).sigmoid()}
        state = None if scale == 1 else noise(1, 2, 8, 4, scale=scale)
        yield heads, gates | {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}


def _conv_calls(noise: Noise, signature: inspect.Signature) -> Iterator[probing.Call]:
    for scale, activation in zip(probing.SCALES, (None, "silu", "silu"), strict=True):
        state = (noise(2, 5, 4, scale=scale),) if "conv_state" in signature.parameters else ()
        x = noise(2, 5, 1 if state else 11, scale=scale)
        dilation = {"dilation": 3} if "dilation" in signature.parameters and activation is None else {}
        yield (x, *state, noise(5, 4), noise(5, scale=scale)), {"activation": activation} | dilation


_OURS: dict[str, tuple[Callable[..., Any], _Calls]] = {
    "torch_chunk_gated_delta_rule": (_delta_rule, _delta_calls),
    "torch_recurrent_gated_delta_rule": (_delta_rule, _delta_calls),
    "causal_conv1d_fn": (_convolve, _conv_calls),
    "causal_conv1d_update": (_convolve_step, _conv_calls),
}
