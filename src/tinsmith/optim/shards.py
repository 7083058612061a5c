"""Parameters that FSDP2 has split by rows among processes, and their state.

The state is that of the whole parameter, split by rows in its turn. So it means the same at every world size. A
quantized state has a row for each block. Where its shards end elsewhere than the parameter's, the weights between the
two ends are sent to the process that holds their block, and come back updated.
"""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.optim.chunks import write_range
from tinsmith.optim.state import Batch, Field, Update, block_size, is_quantized


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second, and some builds lack it
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """This process's part of a DTensor, not a copy. Anything else is returned as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def whole(tensor: Any) -> Any:
    # Offloaded shards are on the CPU, which the mesh's back end may not take.
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_distributed(tensor) else tensor


@dataclass(frozen=True)
class Split:
    """The processes that share a parameter's rows. One that is whole has no group."""

    group: "distributed.ProcessGroup | None" = None
    rank: int = 0
    size: int = 1
    device_type: str = "cpu"  # the mesh's. No back end takes MPS tensors, so those travel through the CPU.

    def bounds(self, rows: int) -> list[int]:
        """Where each process's rows start, as `torch.chunk` has it, and where the last one's end."""
        return [min(rank * -(-rows // self.size), rows) for rank in range(self.size + 1)]

    def own(self, bounds: Sequence[int]) -> tuple[int, int]:
        return bounds[self.rank], bounds[self.rank + 1]

    def weight_bounds(self, shape: Sequence[int]) -> list[int]:
        """In elements."""
        return [row * prod(shape[1:]) for row in self.bounds(shape[0] if shape else 1)]

    def state_bounds(self, shape: Sequence[int], bits: int) -> list[int]:
        if not is_quantized(bits):
            return self.weight_bounds(shape)
        count, size = prod(shape), block_size(bits)
        return [min(block * size, count) for block in self.bounds(-(-count // size))]

    def part_of(self, field: Field) -> Field:
        if self.size == 1:
            return field
        start, stop = self.own(self.bounds(field.shape[0]))
        return field._replace(shape=(stop - start, *field.shape[1:]))

    def rows_of(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else tensor[slice(*self.own(self.bounds(tensor.shape[0])))]

    def moved(self, values: Tensor, source: Sequence[int], target: Sequence[int]) -> Tensor:
        """This process's elements under the bounds `target`, flat, given those under `source`. A collective."""

        def overlaps(start: int, stop: int, bounds: Sequence[int]) -> list[int]:
            return [max(0, min(stop, high) - max(start, low)) for low, high in itertools.pairwise(bounds)]

        sent = self._for_backend(values.reshape(-1))
        counts = overlaps(*self.own(target), source)
        received = sent.new_empty(sum(counts))
        distributed.all_to_all_single(received, sent, counts, overlaps(*self.own(source), target), group=self.group)
        return received.to(values.device)

    def total(self, value: float) -> float:
        """The sum over the processes, the same in each. A collective."""
        if self.size == 1:
            return value
        summed = self._for_backend(torch.tensor([value], dtype=torch.float64, device="cpu"))
        distributed.all_reduce(summed, group=self.group)
        return summed.item()

    def _for_backend(self, tensor: Tensor) -> Tensor:
        return tensor.cpu() if self.device_type in ("cpu", "mps") else tensor.to(self.device_type)


WHOLE = Split()


def split_of(parameter: Any) -> Split:
    if not is_distributed(parameter):
        return WHOLE
    mesh, placements = parameter.device_mesh, parameter.placements
    axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if not axes:
        return WHOLE
    if len(axes) > 1 or placements[axes[0]] != sys.modules["torch.distributed.tensor"].Shard(0):
        raise UsageError(
            f"a parameter of shape {list(parameter.shape)} is placed as {placements}",
            "Tinsmith's optimizers need it split by rows along one axis of the mesh, as fully_shard does by default",
        )
    return Split(mesh.get_group(axes[0]), mesh.get_local_rank(axes[0]), mesh.size(axes[0]), mesh.device_type)


def placed_like(parameter: Any, part: Tensor, shape: Sequence[int]) -> Tensor:
    """The tensor of that shape of which this process holds `part`."""
    if not is_distributed(parameter):
        return part
    dtensor, strides = sys.modules["torch.distributed.tensor"].DTensor, torch.empty(shape, device="meta").stride()
    mesh, placements = parameter.device_mesh, parameter.placements
    placed: Tensor = dtensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)
    return placed.to(part.device)  # from_local moves it to the mesh's device, where FSDP's offloaded weights are not


def local_gradient(parameter: Any, gradient: Any) -> Any:
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local(gradient)


def step(batch: Batch, split: Split, update: Update) -> None:
    """Update a batch of DTensors, by giving `update` batches of plain tensors."""
    aligned = []
    for member, parameter in enumerate(batch.weights):
        of_weights = split.weight_bounds(parameter.shape)
        of_state = split.state_bounds(parameter.shape, batch.variant.bits)
        weights, gradients = local(parameter), local_gradient(parameter, batch.gradients[member])
        state = {name: local(value) for name, value in batch.states[member].items()}
        if of_weights == of_state:
            aligned.append((member, weights, gradients, state, of_state[split.rank]))
            continue
        moved_weights, moved_gradients = (split.moved(each, of_weights, of_state) for each in (weights, gradients))
        update(batch.part(member, moved_weights, moved_gradients, state, of_state[split.rank]))
        returned = split.moved(moved_weights, of_state, of_weights)
        if returned.numel():
            write_range(weights, 0, returned)
    if aligned:
        update(batch.parts(aligned))
    torch.autograd.graph.increment_version(batch.weights)
