"""Makes a parameter's state: as zeros, or as a copy of saved state at any width."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.optim import shards
from tinsmith.optim.encoding import decode_chunks, encode, in_blocks
from tinsmith.optim.options import Group
from tinsmith.optim.rounding import noise_counter, sample_noise
from tinsmith.optim.rules import AdamRule, Algorithm
from tinsmith.optim.state import (
    FACTOR_NAMES,
    Field,
    State,
    Store,
    factor_fields,
    field_names,
    fields,
    is_quantized,
    range_of,
    state_of,
    width_for,
)


@dataclass(frozen=True)
class StateAllocator:
    """Makes the state of one algorithm's parameters in one store."""

    algorithm: Algorithm
    store: Store

    def width(self, parameter: Tensor, group: Group) -> int:
        return width_for(parameter.numel(), self.algorithm.state_bits(group))

    def reserve(self, group: Group) -> None:
        """Reserves space in the store for this process's part of a new group's state."""
        sized = [each for each in group["params"] if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
        self.store.reserve([shards.split_of(p).part_of(field) for p in sized for field in self._fields(p, group)])

    def _fields(self, parameter: Tensor, group: Group) -> tuple[Field, ...]:
        return fields(parameter.shape, self.width(parameter, group), self.algorithm.moments)

    def tensors(self, state: State) -> list[Tensor]:
        return [state[name] for name in field_names(state["bits"], self.algorithm.moments)]

    def factor_names(self) -> tuple[str, ...]:
        return FACTOR_NAMES if self.algorithm.is_factored else ()

    def is_usable(self, state: State, parameter: Tensor, group: Group) -> bool:
        """Whether a step can use it as it is: it has the group's width, and lies in the store."""
        return (
            state["bits"] == self.width(parameter, group)
            and all(self.store.holds(shards.local(tensor), parameter.device) for tensor in self.tensors(state))
            and all(state[name].device == parameter.device for name in self.factor_names())
        )

    def zeros(self, parameter: Tensor, group: Group) -> State:
        split, tensors = shards.split_of(parameter), {}
        for field in self._fields(parameter, group):
            part = self.store.zeros(split.part_of(field), parameter.device)
            tensors[field.name] = shards.placed_like(parameter, part, field.shape)
        for name, shape, dtype in factor_fields(parameter.shape) if self.algorithm.is_factored else ():
            tensors[name] = torch.zeros(shape, dtype=dtype, device=parameter.device)
        return state_of(parameter.shape, self.width(parameter, group), tensors)

    def copy(self, source: State, parameter: Tensor, group: Group, index: int) -> State:
        """A copy of the state in the store, at the group's width. At the same width no bit changes.

        Processes exchange nothing for state that has this width and is split as the parameter is. Some may then copy
        while others do not, as those with an empty shard.
        """
        state = self.zeros(parameter, group) | {"step": source["step"]}
        bits, split = state["bits"], shards.split_of(parameter)
        for name in self.factor_names():
            if not (state[name].copy_(source[name]).isfinite() & (state[name] >= 0)).all():
                raise UsageError(f"the saved moments of parameter {index} hold NaN, infinity or a negative square")
        if bits == 0 or source["bits"] == 0:
            return state
        targets, saved = list(map(shards.local, self.tensors(state))), self.tensors(source)
        bounds, saved_bounds = (split.state_bounds(parameter.shape, each) for each in (bits, source["bits"]))
        split_alike = bounds == saved_bounds and all(shards.split_of(each) == split for each in saved)
        saved = list(map(shards.local if split_alike else shards.whole, saved))
        if source["bits"] == bits and is_quantized(bits):
            for target, values in zip(targets, saved, strict=True):
                _fill(target, values if split_alike else split.rows_of(values))
            return state

        rule = self.algorithm.rule_of(group)
        begin, end = split.own(bounds)
        first_saved = begin if split_alike else 0  # the element at which `saved` starts
        for start, stop, flat in decode_chunks(saved, source["bits"], begin - first_saved, end - first_saved):
            moments = [in_blocks(moment.to(parameter.device), bits) for moment in flat]
            if not all(moment.isfinite().all() for moment in moments) or any((each < 0).any() for each in moments[1:]):
                raise UsageError(f"the saved moments of parameter {index} hold NaN, infinity or a negative square")
            if is_quantized(bits) and isinstance(rule, AdamRule):
                # A second moment that has underflowed would otherwise stretch its whole block's grid.
                bound = moments[1].sqrt() * rule.ratio_limit
                moments[0] = moments[0].clamp(-bound, bound)
            # The complement of the seed gives noise that no step uses.
            counter = noise_counter(~rule.seed, source["step"], index, begin + start)
            noise = sample_noise(torch.tensor(counter, dtype=torch.int32, device=parameter.device), moments[0])
            for target, values in zip(range_of(targets, bits, start, stop), encode(moments, bits, noise), strict=True):
                _fill(target, values)
        return state


def _fill(target: Tensor, values: Tensor) -> None:
    # The target may be mapped from a file, and pages that a Mac's GPU writes to may not be marked as dirty.
    target.copy_(values.cpu() if target.is_cpu else values)
