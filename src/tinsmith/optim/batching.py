"""Groups the parameters that have a gradient into batches, one for each kernel, and gives each its state.

On many small tensors, such as adapters, that would be most of a step's time. So the grouping is cached as indices,
under a key made of all that it depends on. No tensor is cached: users can free any of them.
"""

from collections import defaultdict
from collections.abc import MutableMapping
from operator import attrgetter

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.ops.quantization.trainable import Int8Weight
from tinsmith.optim import options, shards
from tinsmith.optim.allocation import StateAllocator
from tinsmith.optim.options import Group
from tinsmith.optim.state import Batch, State, Variant

States = MutableMapping[Tensor, State]
# What the members of a batch share. The first is their group's number, and the last is None for plain tensors.
_Kind = tuple[int, torch.device, Variant, shards.Split | None]


class Batcher:
    def __init__(self, allocator: StateAllocator) -> None:
        self._allocator = allocator
        self._key: object = None
        self._members: dict[_Kind, list[int]] = {}  # by their index among the parameters of all groups
        self._state_indices: list[int] = []  # each parameter's among the values of the state: hashing a tensor is slow
        self._singles: dict[int, tuple[object, Variant]] = {}  # the key and the result of `single`, by index

    def batches(self, groups: list[Group], states: States) -> list[tuple[Group, Batch, shards.Split | None]]:
        parameters = [parameter for group in groups for parameter in group["params"]]
        gradients = list(map(attrgetter("grad"), parameters))
        widths = [(self._allocator.algorithm.state_bits(group), len(group["params"])) for group in groups]
        if _key_of(widths, parameters, gradients, states) != self._key:
            self._regroup(groups, states)
            self._key = _key_of(widths, parameters, gradients, states)
        values, state_indices, batches = list(states.values()), self._state_indices, []
        for (group, device, variant, split), indices in self._members.items():
            weights, grads = [parameters[each] for each in indices], [gradients[each] for each in indices]
            batch = Batch(device, variant, weights, grads, [values[state_indices[each]] for each in indices], indices)
            batches.append((groups[group], batch, split))
        return batches

    def single(self, parameter: Tensor, gradient: Tensor, group: Group, index: int, states: States) -> Batch:
        """The batch of one plain tensor."""
        state, device = states.get(parameter, {}), parameter.device
        kinds = (parameter.dtype, gradient.dtype, gradient.layout, device, self._allocator.algorithm.state_bits(group))
        key, variant = self._singles.get(index, (None, None))
        if variant is None or key != (kinds, id(state), state.get("bits")):
            variant = self._prepare(parameter, gradient, group, index, states)
            state = states[parameter]
            self._singles[index] = (kinds, id(state), state["bits"]), variant
        return Batch(device, variant, [parameter], [gradient], [state], [index])

    def _regroup(self, groups: list[Group], states: States) -> None:
        members, listed = defaultdict(list), options.numbered(groups)
        for index, (number, parameter) in enumerate(listed):
            if parameter.grad is not None:
                variant = self._prepare(parameter, parameter.grad, groups[number], index, states)
                split = shards.split_of(parameter) if shards.is_distributed(parameter) else None
                members[number, parameter.device, variant, split].append(index)
        order = {id(parameter): index for index, parameter in enumerate(states)}
        self._members, self._state_indices = members, [order.get(id(parameter), -1) for _, parameter in listed]

    def _prepare(self, parameter: Tensor, gradient: Tensor, group: Group, index: int, states: States) -> Variant:
        """Makes the state at a first gradient, and follows a change of width or device."""
        if gradient.layout is not torch.strided:
            raise UsageError("Tinsmith's optimizers need dense gradients", "build embeddings with sparse=False")
        options.check_dtypes(parameter.dtype, gradient.dtype)
        options.check_width(group["state_bits"])
        state, allocator = states.get(parameter), self._allocator
        if not state or not allocator.is_usable(state, parameter, group):
            options.check_parameter(parameter)
            with torch.inference_mode(False):
                if state:
                    allocator.store.sync()
                state = allocator.copy(state, parameter, group, index) if state else allocator.zeros(parameter, group)
            states[parameter] = state
        weights = torch.int8 if isinstance(parameter, Int8Weight) else parameter.dtype
        return Variant(weights, gradient.dtype, state["bits"], allocator.algorithm.moments)


def _key_of(widths: object, parameters: list[Tensor], gradients: list[Tensor | None], states: States) -> object:
    return (
        widths,
        list(map(id, parameters)),
        list(map(attrgetter("dtype"), parameters)),
        list(map(attrgetter("device"), parameters)),
        [None if gradient is None else gradient.layout is torch.strided and gradient.dtype for gradient in gradients],
        list(map(id, states)),
        [state.get("bits") for state in states.values()],
    )
