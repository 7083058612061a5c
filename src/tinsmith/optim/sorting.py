"""Sorts the parameters that have a gradient into batches, and gives each its state.

On many small tensors, such as adapters, sorting would be most of a step's time. So the order is remembered, and used
again while a summary of all that it depends on stays the same. No tensor is remembered: users can free any of them.
"""

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.optim import options, shards
from tinsmith.optim.batch import Batch, Variant
from tinsmith.optim.keeper import Keeper
from tinsmith.optim.options import Group
from tinsmith.optim.state import State

States = MutableMapping[Tensor, State]

_gradient_of = attrgetter("grad")
_dtype_of = attrgetter("dtype")
_device_of = attrgetter("device")


@dataclass
class _Places:
    """Where one batch's members are found."""

    group: int
    device: torch.device
    variant: Variant
    split: shards.Split | None  # None for plain tensors
    parameters: list[int] = field(default_factory=list)  # among those of all groups
    states: list[int] = field(default_factory=list)  # among the values of the optimizer's state


class Sorter:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._summary: object = None
        self._places: list[_Places] = []
        self._alone: dict[int, tuple[object, Variant]] = {}  # by the parameter's index

    def batches(self, groups: list[Group], states: States) -> list[tuple[Group, Batch, shards.Split | None]]:
        parameters = [parameter for group in groups for parameter in group["params"]]
        gradients = list(map(_gradient_of, parameters))
        widths = [(self._keeper.algorithm.state_bits(group), len(group["params"])) for group in groups]
        if _summary(widths, parameters, gradients, states) != self._summary:
            self._places = _sort(groups, states, self._keeper)
            self._summary = _summary(widths, parameters, gradients, states)
        values = list(states.values())
        return [
            (
                groups[places.group],
                Batch(
                    places.device,
                    places.variant,
                    weights=[parameters[index] for index in places.parameters],
                    gradients=[gradients[index] for index in places.parameters],
                    states=[values[index] for index in places.states],
                    indices=places.parameters,
                ),
                places.split,
            )
            for places in self._places
        ]

    def alone(self, parameter: Tensor, gradient: Tensor, group: Group, index: int, states: States) -> Batch:
        """The batch of one plain tensor."""
        state, device = states.get(parameter, {}), parameter.device
        kinds = (parameter.dtype, gradient.dtype, gradient.layout, device, self._keeper.algorithm.state_bits(group))
        summary, variant = self._alone.get(index, (None, None))
        if variant is None or summary != (kinds, id(state), state.get("bits")):
            variant = _settle(parameter, gradient, group, index, states, self._keeper)
            state = states[parameter]
            self._alone[index] = (kinds, id(state), state["bits"]), variant
        return Batch(device, variant, [parameter], [gradient], [state], [index])


def _summary(widths: object, parameters: list[Tensor], gradients: list[Tensor | None], states: States) -> object:
    return (
        widths,
        list(map(id, parameters)),
        list(map(_dtype_of, parameters)),
        list(map(_device_of, parameters)),
        [None if gradient is None else gradient.layout is torch.strided and gradient.dtype for gradient in gradients],
        list(map(id, states)),
        [state.get("bits") for state in states.values()],
    )


def _sort(groups: list[Group], states: States, keeper: Keeper) -> list[_Places]:
    found: dict[tuple[int, torch.device, Variant, shards.Split | None], _Places] = {}
    members = [(number, parameter) for number, group in enumerate(groups) for parameter in group["params"]]
    for index, (number, parameter) in enumerate(members):
        if parameter.grad is None:
            continue
        variant = _settle(parameter, parameter.grad, groups[number], index, states, keeper)
        split = shards.split_of(parameter) if shards.is_distributed(parameter) else None
        key = (number, parameter.device, variant, split)
        if key not in found:
            found[key] = _Places(*key)
        found[key].parameters.append(index)
    order = {id(parameter): place for place, parameter in enumerate(states)}
    for places in found.values():
        places.states = [order[id(members[index][1])] for index in places.parameters]
    return list(found.values())


def _settle(parameter: Tensor, gradient: Tensor, group: Group, index: int, states: States, keeper: Keeper) -> Variant:
    """Makes the state at a first gradient, and follows a change of width or device."""
    if gradient.layout is not torch.strided:
        raise UsageError("Tinsmith's optimizers need dense gradients; build embeddings with sparse=False")
    options.check_dtypes(parameter.dtype, gradient.dtype)
    options.check_width(group["state_bits"])
    state = states.get(parameter)
    if not state or not keeper.suits(state, parameter, group):
        options.check_parameter(parameter)
        with torch.inference_mode(False):
            if state:
                keeper.store.lend()
            state = keeper.converted(state, parameter, group, index) if state else keeper.fresh(parameter, group)
        states[parameter] = state
    return Variant(parameter.dtype, gradient.dtype, state["bits"], keeper.algorithm.moments)
