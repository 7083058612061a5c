"""A step's linear layers. Those that read one input share a launch, which costs as much as a small matrix does.

Quantized weights, and all on a CPU, go to the kernel for few tokens. Other weights are joined for torch's matmul.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith import devices
from tinsmith.generation.overriding import Forwards, overridden
from tinsmith.nn.adapter_layers import decode_together
from tinsmith.nn.instances import can_bypass
from tinsmith.nn.streamed import StreamedWeight

# A wrong guess only costs time, since a layer that gets another input than its sibling computes its own product.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
_JOINED = "_tinsmith_joined"  # on the first of the siblings: their weight and bias
_JOINS_LATE = "_tinsmith_joins_late"  # likewise, if they stream: the names of those


@dataclass(frozen=True)
class Matmul:
    layers: tuple[Any, ...]
    joined: tuple[Tensor, ...]  # the weight and any bias that the layers' own are views of; or nothing

    def forwards(self) -> Forwards:
        """For one step. The first layer that is called computes for all."""
        waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not (waiting or args or kwargs) and (outputs := self._outputs(x)):
                waiting.update((each, (x, output)) for each, output in zip(self.layers, outputs, strict=True))
            given, output = waiting.pop(layer, (None, None))
            return output if given is x else type(layer).forward(layer, x, *args, **kwargs)

        return {layer: functools.partial(forward, layer) for layer in self.layers}

    def _outputs(self, x: Tensor) -> list[Tensor] | None:
        # The parts of several tokens would not be contiguous, which a model may count on.
        if x.numel() == self.layers[0].in_features and (joined := self.joined or _joined_copies(self.layers)):
            return list(functional.linear(x, *joined).split([each.out_features for each in self.layers], -1))
        with overridden(dict.fromkeys(self.layers)):
            return decode_together(self.layers, x)


def matmuls_of(model: nn.Module, device: torch.device) -> list[Matmul]:
    """Those that a step does better than the layers themselves."""
    groups = (each for each in _groups(model) if len(each) > 1 or device.type == "cpu")
    return [Matmul(each, _joined(each)) for each in groups]


@torch.no_grad()
def join_siblings(model: nn.Module) -> None:
    """Moves their floating-point weights next to each other. The model works as before, and is no larger."""
    for layers in _groups(model):
        if len(layers) > 1 and all(map(_is_plain, layers)) and len(set(map(_kind, layers))) == 1:
            names = ("weight",) if layers[0].bias is None else ("weight", "bias")
            if isinstance(layers[0].weight, StreamedWeight):
                vars(layers[0])[_JOINS_LATE] = names
                continue
            vars(layers[0])[_JOINED] = tuple(
                _moved_together([getattr(each, name) for each in layers]) for name in names
            )
            devices.release_cache(layers[0].weight.device)


def _groups(parent: nn.Module) -> Iterator[tuple[Any, ...]]:
    """Every linear layer, alone or with its siblings. One with an adapter counts as a whole."""
    linear = {}
    for name, child in parent.named_children():
        if not isinstance(child._modules.get("base_layer", child), nn.Linear):
            yield from _groups(child)
        elif can_bypass(child):
            linear[name] = child
    for names in _SIBLINGS:
        if siblings := tuple(linear.pop(name) for name in names if name in linear):
            yield siblings
    yield from ((each,) for each in linear.values())


def _is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and type(layer.weight) in (nn.Parameter, StreamedWeight)


def _kind(layer: Any) -> tuple[Any, ...]:
    return type(layer.weight), layer.in_features, layer.weight.dtype, layer.weight.device, layer.bias is None


def _moved_together(parameters: list[Tensor]) -> Tensor:
    whole = torch.cat(parameters)
    for parameter, part in zip(parameters, whole.split(list(map(len, parameters))), strict=True):
        parameter.data = part
    return whole


def _joined_copies(layers: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """A GPU may sum in another order for a wider matrix, and streaming must change no answer."""
    return tuple(torch.cat([getattr(each, name) for each in layers]) for name in vars(layers[0]).get(_JOINS_LATE, ()))


def _joined(layers: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Moving or casting the model gives each layer memory of its own again."""
    joined: tuple[Tensor, ...] = vars(layers[0]).get(_JOINED, ())
    if not joined or not all(map(_is_plain, layers)) or sum(each.out_features for each in layers) != len(joined[0]):
        return ()
    return joined if all(each.weight.untyped_storage() is joined[0].untyped_storage() for each in layers) else ()
