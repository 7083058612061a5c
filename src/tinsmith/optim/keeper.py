"""Makes a parameter's state: new, or as a copy of saved state at any width."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.optim import shards
from tinsmith.optim.algorithms import Algorithm
from tinsmith.optim.chunks import chunks, read_range
from tinsmith.optim.options import Group
from tinsmith.optim.packing import decode, encode, in_blocks
from tinsmith.optim.rounding import draw_noise, noise_counter
from tinsmith.optim.rules import AdamRule
from tinsmith.optim.state import Field, State, block_size, field_names, fields, is_packed, range_of, state_of, width_for
from tinsmith.optim.store import Store


@dataclass(frozen=True)
class Keeper:
    algorithm: Algorithm
    store: Store

    def width(self, parameter: Tensor, group: Group) -> int:
        return width_for(parameter.numel(), self.algorithm.state_bits(group))

    def local_fields(self, parameter: Tensor, group: Group) -> list[Field]:
        """What this process holds of the parameter's state."""
        split = shards.split_of(parameter)
        return list(map(split.part_of, fields(parameter.shape, self.width(parameter, group), self.algorithm.moments)))

    def tensors(self, state: State) -> list[Tensor]:
        return [state[name] for name in field_names(state["bits"], self.algorithm.moments)]

    def suits(self, state: State, parameter: Tensor, group: Group) -> bool:
        """Whether a step can use it as it is."""
        return state["bits"] == self.width(parameter, group) and all(
            self.store.holds(shards.local(tensor), parameter.device) for tensor in self.tensors(state)
        )

    def fresh(self, parameter: Tensor, group: Group) -> State:
        bits, split = self.width(parameter, group), shards.split_of(parameter)
        tensors = {
            field.name: shards.placed_like(
                parameter, self.store.zeros(split.part_of(field), parameter.device), field.shape
            )
            for field in fields(parameter.shape, bits, self.algorithm.moments)
        }
        return state_of(parameter.shape, bits, tensors)

    def converted(self, source: State, parameter: Tensor, group: Group, index: int) -> State:
        """A copy of the state in the store, at the group's width. At the same width no bit changes.

        Processes exchange nothing for state that has this width and is split as the parameter is. Some may then copy
        while others do not, as those with an empty shard.
        """
        state = self.fresh(parameter, group) | {"step": source["step"]}
        bits, split = state["bits"], shards.split_of(parameter)
        if bits == 0 or source["bits"] == 0:
            return state
        targets, saved = list(map(shards.local, self.tensors(state))), self.tensors(source)
        bounds, saved_bounds = (split.state_bounds(parameter.shape, each) for each in (bits, source["bits"]))
        alike = bounds == saved_bounds and all(shards.split_of(each) == split for each in saved)
        saved = list(map(shards.local if alike else shards.whole, saved))
        if source["bits"] == bits and is_packed(bits):
            for target, values in zip(targets, saved, strict=True):
                _fill(target, values if alike else split.rows_of(values))
            return state

        rule = self.algorithm.rule_of(group)
        begin, end = split.own(bounds)
        absent = begin if alike else 0
        for start, stop, flat in moments_of(saved, source["bits"], begin - absent, end - absent):
            moments = [in_blocks(moment.to(parameter.device), bits) for moment in flat]
            if not all(moment.isfinite().all() for moment in moments) or any((each < 0).any() for each in moments[1:]):
                raise UsageError(f"the saved moments of parameter {index} hold NaN, infinity or a negative square")
            if is_packed(bits) and isinstance(rule, AdamRule):
                # A second moment that has underflowed would otherwise stretch its whole block's grid.
                bound = moments[1].sqrt() * rule.ratio_limit
                moments[0] = moments[0].clamp(-bound, bound)
            # The complement of the seed gives noise that no step uses.
            counter = noise_counter(~rule.seed, source["step"], index, begin + start)
            noise = draw_noise(torch.tensor(counter, dtype=torch.int32, device=parameter.device), moments[0])
            for target, values in zip(range_of(targets, bits, start, stop), encode(moments, bits, noise), strict=True):
                _fill(target, values)
        return state


def _fill(target: Tensor, values: Tensor) -> None:
    # The target may be mapped from a file, and pages that a Mac's GPU writes to may not be marked as dirty.
    target.copy_(values.cpu() if target.is_cpu else values)


def moments_of(tensors: list[Tensor], bits: int, begin: int, end: int) -> Iterator[tuple[int, int, list[Tensor]]]:
    """The moments of those elements in float32, flat, a chunk at a time. A chunk's ends are counted from `begin`."""
    for start, stop in chunks(end - begin):
        low, high = begin + start, begin + stop
        if is_packed(bits):
            stored, skipped = [part.contiguous() for part in range_of(tensors, bits, low, high)], low % block_size(bits)
        else:
            stored, skipped = [read_range(tensor.detach(), low, high) for tensor in tensors], 0
        yield start, stop, [moment.view(-1)[skipped : skipped + stop - start] for moment in decode(stored, bits)]
