"""Steps part of a parameter against state that holds only that part, with the results of a whole step."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tinsmith.optim.batch import Batch, Update
from tinsmith.optim.chunks import read_range, write_range


class Range(NamedTuple):
    member: int  # of the batch
    start: int  # a multiple of the block size
    stop: int  # likewise, or the member's end
    tensors: Sequence[Tensor]  # on the batch's device, as `state.fields([stop - start], ...)` describes them


def step_ranges(batch: Batch, ranges: Sequence[Range], update: Update) -> None:
    weights = [read_range(batch.weights[each.member], each.start, each.stop) for each in ranges]
    names = batch.variant.field_names
    update(
        Batch(
            batch.device,
            batch.variant,
            weights,
            gradients=[read_range(batch.gradients[each.member], each.start, each.stop) for each in ranges],
            states=[
                dict(zip(names, each.tensors, strict=True), step=batch.states[each.member]["step"]) for each in ranges
            ],
            indices=[batch.indices[each.member] for each in ranges],
            offsets=[batch.offset(each.member) + each.start for each in ranges],
        )
    )
    for each, stepped in zip(ranges, weights, strict=True):
        if not batch.weights[each.member].is_contiguous():  # so the range may have been a copy
            write_range(batch.weights[each.member], each.start, stepped)
