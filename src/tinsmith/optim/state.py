"""One parameter's state (docs/formats.md), a step's batch of them, and the store that they live in.

`moments` is how many a rule keeps for each element: two for Adam, and one for the others. Without momentum their
width is 0. Adafactor also keeps a mean square for each row and column, which is small, and stays whole and in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT_VERSION = 2  # Adafactor's; the others write version 1
FACTOR_NAMES = ("row_var", "col_var")
WIDTHS = (4, 8, 16, 32)
LEAST_NARROW_COUNT = 4096
HEADER_WORDS = 3  # of two moments; one has only the first

State = dict[str, Any]


class Field(NamedTuple):
    """One tensor of a state."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def width_for(count: int, state_bits: int) -> int:
    """Small tensors are mostly norms and biases: they cost nothing, and their gradients vary the most."""
    return int(state_bits) if count >= LEAST_NARROW_COUNT or state_bits == 0 else 32


def is_quantized(bits: int) -> bool:
    return bits in (4, 8)


def block_size(bits: int) -> int:
    return 128 if bits == 4 else 256


def field_names(bits: int, moments: int = 2) -> tuple[str, ...]:
    if is_quantized(bits):
        return ("codes", "headers")
    if bits == 0:
        return ()
    return ("exp_avg", "exp_avg_sq") if moments == 2 else ("momentum_buffer",)


def fields(shape: Sequence[int], bits: int, moments: int = 2) -> tuple[Field, ...]:
    """At every width, all zero bytes mean zero moments."""
    if not is_quantized(bits):
        dtype = torch.bfloat16 if bits == 16 else torch.float32
        return tuple(Field(name, tuple(shape), dtype) for name in field_names(bits, moments))
    blocks = -(-prod(shape) // block_size(bits))
    return (
        Field("codes", (blocks, block_size(bits) * bits * moments // 8), torch.uint8),
        Field("headers", (blocks, HEADER_WORDS if moments == 2 else 1), torch.int32),
    )


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """As Adafactor sees a tensor: cut at the axis that leaves the fewest rows and columns. A vector is one column."""
    cuts = [(prod(shape[:axis]), prod(shape[axis:])) for axis in range(len(shape), -1, -1)]
    return min(cuts, key=sum)


def factor_fields(shape: Sequence[int]) -> tuple[Field, ...]:
    sizes = zip(FACTOR_NAMES, matrix_shape(shape), strict=True)
    return tuple(Field(name, (size,), torch.float32) for name, size in sizes)


def state_bytes(count: int, state_bits: int, moments: int = 2) -> int:
    """The size of the state of a parameter with `count` elements."""
    bits = width_for(count, state_bits) if moments else 0
    return sum(field.nbytes for field in fields([count], bits, moments))


def state_of(shape: Sequence[int], bits: int, tensors: dict[str, Tensor]) -> State:
    """A state at step 0. A quantized one keeps its shape as a tensor: distributed checkpoints cannot flatten a list."""
    state = {"step": 0, "bits": bits, **tensors}
    if is_quantized(bits):
        # Beside the others: torch's set_state_dict refuses state that is on two devices.
        state["shape"] = torch.tensor(list(shape), dtype=torch.int64, device=tensors["codes"].device)
    return state


def fresh_state(shape: Sequence[int], bits: int, device: torch.device, moments: int = 2) -> State:
    zeros = {name: torch.zeros(size, dtype=dtype, device=device) for name, size, dtype in fields(shape, bits, moments)}
    return state_of(shape, bits, zeros)


def shape_of(state: State, moments: int = 2) -> list[int]:
    """The shape of the state's parameter."""
    bits = state["bits"]
    return list(state["shape"].tolist() if is_quantized(bits) else state[field_names(bits, moments)[0]].shape)


def range_of(tensors: Sequence[Tensor], bits: int, start: int, stop: int) -> list[Tensor]:
    """Views of a state's tensors for the elements from `start`, a multiple of the block size, to `stop`."""
    if not is_quantized(bits):
        return [tensor.view(-1)[start:stop] for tensor in tensors]
    return [tensor[start // block_size(bits) : -(-stop // block_size(bits))] for tensor in tensors]


class Variant(NamedTuple):
    """What picks a kernel."""

    weights: torch.dtype  # int8 for an `Int8Weight`
    gradients: torch.dtype
    bits: int
    moments: int = 2

    def __str__(self) -> str:
        return f"{self.weights} weights, {self.gradients} gradients, {self.bits}-bit state".replace("torch.", "")

    @property
    def field_names(self) -> tuple[str, ...]:
        return field_names(self.bits, self.moments)


def padded(count: int) -> int:
    """So many factors take whole runs of a GPU thread's."""
    return count + -count % 8


class Factors(NamedTuple):
    """Of a batch at one step of Adafactor. From its place on, a member has its columns' and then its rows', padded."""

    values: Tensor
    places: list[int]
    columns: list[int]

    def of_elements(self, member: int, start: int, stop: int) -> Tensor:
        own, width = self.values[self.places[member] :], self.columns[member]
        if stop - start < width:  # of two rows at most
            indices = torch.arange(start, stop, device=own.device)
            return own[padded(width) + indices // width] * own[indices % width]
        rows = own[padded(width) :][start // width : -(-stop // width)]
        return torch.outer(rows, own[:width]).view(-1)[start % width :][: stop - start]


@dataclass
class Batch:
    """Parameters of one group that share a device and a variant. Each state's `step` is that of the step before."""

    device: torch.device
    variant: Variant
    weights: list[Tensor]
    gradients: list[Tensor]
    states: list[State]
    # The noise follows the parameter's place in the optimizer, and each element's in the whole parameter.
    indices: list[int]
    offsets: Sequence[int] = ()  # of each member's first element; empty where all are whole
    factors: Factors | None = None

    def offset(self, member: int) -> int:
        return self.offsets[member] if self.offsets else 0

    def part(self, member: int, weights: Tensor, gradients: Tensor, state: State, start: int) -> "Batch":
        """A batch of one member's elements from `start` on. They get the results that a step of the whole gives."""
        return self.parts([(member, weights, gradients, state, start)])

    def parts(self, parts: Sequence[tuple[int, Tensor, Tensor, State, int]]) -> "Batch":
        members, weights, gradients, states, starts = map(list, zip(*parts, strict=True))
        indices = [self.indices[each] for each in members]
        offsets = [self.offset(each) + start for each, start in zip(members, starts, strict=True)]
        if factors := self.factors:
            factors = Factors(factors.values, *([listed[each] for each in members] for listed in factors[1:]))
        return replace(
            self, weights=weights, gradients=gradients, states=states, indices=indices, offsets=offsets, factors=factors
        )

    def cut(self, elements: int) -> Iterator["Batch"]:
        """Of whole members: runs of them with at least so many elements, but for the last."""
        start = count = 0
        for stop, gradient in enumerate(self.gradients, 1):
            if (count := count + gradient.numel()) >= elements or stop == len(self.gradients):
                lists = (self.weights, self.gradients, self.states, self.indices)
                yield Batch(self.device, self.variant, *(each[start:stop] for each in lists))  # type: ignore[arg-type]
                start, count = stop, 0

    def tensors(self, member: int) -> list[Tensor]:
        return [self.states[member][name] for name in self.variant.field_names]


Update = Callable[[Batch], None]  # changes the weights and the state's tensors, but not its step counts


class Store:
    """Keeps the state in the memory of its parameter's device. `Offload` overrides this to keep it in a file."""

    def reserve(self, fields: Sequence[Field]) -> None:
        """Told of each new group's state before any of it is made."""

    def zeros(self, field: Field, device: torch.device) -> Tensor:
        """One tensor of the state of a parameter on `device`."""
        return torch.zeros(field.shape, dtype=field.dtype, device=device)

    def holds(self, tensor: Tensor, device: torch.device) -> bool:
        """Whether `zeros` could have made it. Other state is copied in."""
        return tensor.device == device

    def sync(self) -> None:
        """Called before anything but a step reads or writes the state."""

    def begin(self, states: Sequence[State], *, backward: bool) -> None:
        """A step starts. `states` is its likely access order."""

    def step(self, batch: Batch, update: Update) -> None:
        update(batch)

    def end(self) -> None:
        """The step is over, or has failed."""
