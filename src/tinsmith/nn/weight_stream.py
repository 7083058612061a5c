"""Brings the streamed weights of a model's repeated blocks onto the device, for each pass through a block.

The device has a slot or two, each the size of a block, and a block's weights always have the same addresses in the
same slot. Whatever autograd or a tape has kept of them is therefore right again once the block has been read again.
Between a block's turns its modules hold `StreamedWeight`s, so nothing else can see another block's bytes.

csrc/disk/weight_stream.h foresees the order, and reads ahead.
"""

import contextlib
import functools
import itertools
import mmap
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tinsmith import devices
from tinsmith.errors import Phrase, UsageError
from tinsmith.native import library
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.nn.quantization import quantized_parts
from tinsmith.nn.recomputation import is_in_backward
from tinsmith.nn.streamed import StreamedWeight

_LEAST_RING_BYTES = 64 * mmap.PAGESIZE
_MOST_PINNED_BYTES = 1 << 30


def repeated_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """By name, the members of the model's lists. Those that are stages of smaller blocks, as in a UNet, are opened."""
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        is_layer = any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(child).__mro__)
        is_stage = any(map(_repeats, child.modules())) or isinstance(child, nn.ModuleList)
        if is_layer or (isinstance(module, nn.ModuleList) and child._modules and not is_stage):
            found[prefix + name] = child
        else:
            found |= repeated_blocks(child, f"{prefix}{name}.")
    return found


def _repeats(module: nn.Module) -> bool:
    kinds = {type(each).__name__ for each in module.children()}
    return isinstance(module, nn.ModuleList) and len(kinds) == 1 and all(each._modules for each in module)


def streamable_weights(model: nn.Module, *, frozen_only: bool = False) -> list[dict[str, int]]:
    """For each block that has any, the bytes of its matrices by name. Vectors and tied weights stay in memory."""
    owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    uses = Counter(id(each) for _, each in model.named_modules(remove_duplicate=False))

    def weights_of(block: nn.Module, prefix: str) -> Iterator[tuple[str, int]]:
        for path, module in block.named_modules(prefix=prefix):
            if uses[id(module)] == 1:
                yield from ((f"{path}.{name}", each.quantized.nbytes) for name, each in quantized_parts(module).items())
                for name, each in module.named_parameters(path, recurse=False):
                    stays = isinstance(each, DeferredParameter) or (frozen_only and each.requires_grad)
                    if each.dim() > 1 and each.numel() and owners[id(each)] == 1 and not stays:
                        yield name, each.nbytes

    return list(filter(None, (dict(weights_of(block, name)) for name, block in repeated_blocks(model).items())))


def spread(count: int, total: int) -> list[int]:
    """Which of `total` blocks stream, if `count` do. The disk goes on reading while those between them run."""
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


class Buffers(NamedTuple):
    """The bytes that streaming takes."""

    slots: list[list[int]]  # on the device. Each tensor has memory of its own, as it would if it did not stream.
    ring: int  # on the host

    @classmethod
    def of(cls, blocks: Sequence[Sequence[int]], device_type: str) -> "Buffers":
        """For blocks with tensors of these sizes. The ring holds one, so it is read while the one before it runs."""
        count, ring = 1, max(max(map(sum, blocks)) * 9 // 8, _LEAST_RING_BYTES)
        if device_type == "cuda":  # which also copies meanwhile, and pins memory in powers of two
            count, ring = min(2, len(blocks)), min(1 << (ring - 1).bit_length(), _MOST_PINNED_BYTES)
        ranked = [sorted(sizes, reverse=True) for sizes in blocks]
        sharing = (itertools.zip_longest(*ranked[first::count], fillvalue=0) for first in range(count))
        return cls([list(map(max, sizes)) for sizes in sharing], ring)


class _Place(NamedTuple):
    holder: dict[str, Any]  # a module's parameters or buffers
    name: str
    weight: StreamedWeight


class WeightStream:
    """The hooks of the model's blocks own it. One pass may run at a time."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._places = [sorted(_places_in(block), key=lambda each: -each.weight.nbytes) for block in blocks]
        self._device = device = self._places[0][0].weight.device
        buffers = Buffers.of([[each.weight.nbytes for each in places] for places in self._places], device.type)
        with torch.inference_mode(False):
            self._slots = [[torch.empty(n, dtype=torch.uint8, device=device) for n in each] for each in buffers.slots]
            ring = torch.empty(buffers.ring, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
            self._views = [
                list(map(_view, self._slots[self._slot_of(block)], places)) for block, places in enumerate(self._places)
            ]
        self._handle = self._open(ring)
        weakref.finalize(self, _close, self._handle, os.getpid())
        if device.type == "cuda":
            self._copying = torch.cuda.Stream(device)
            self._vacated = [torch.cuda.current_stream(device).record_event() for _ in self._slots]
        self._actions: list[list[Callable[[], None]]] = [[] for _ in blocks]
        self._current: int | None = None
        self._first_node = 0  # of the block whose forward pass is running
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(functools.partial(self._before_forward, index), prepend=True)
            block.register_forward_hook(functools.partial(self._after_forward, index))

    def __len__(self) -> int:
        return len(self._places)

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes that have been read, and how many blocks came unforeseen."""
        read, surprises = library.ops()._weights_report(self._handle)
        return read, surprises

    def after_reading(self, module: nn.Module, action: Callable[[], None]) -> None:
        """The action may change the module's weights in place, each time that they have been read."""
        for places, actions in zip(self._places, self._actions, strict=True):
            if any(each.holder is module._parameters for each in places):
                actions.append(action)

    def enter(self, block: int, *, backward: bool) -> None:
        """Gives this block its weights, and takes the last one's away."""
        if block != self._current:
            self._leave()
        is_missing = library.ops()._weights_visit(self._handle, block, torch.is_grad_enabled(), backward)
        if is_missing:
            with self._refilling(self._slot_of(block)), _explaining_failures():
                library.ops()._weights_deliver(self._handle, self._slots[self._slot_of(block)])
        self._current = block
        for (holder, name, _), view in zip(self._places[block], self._views[block], strict=True):
            if isinstance(holder.get(name), StreamedWeight):  # or else the module has been given another
                holder[name] = view
        for action in self._actions[block] if is_missing else ():
            action()

    def _leave(self) -> None:
        block, self._current = self._current, None
        if block is not None:
            for (holder, name, weight), view in zip(self._places[block], self._views[block], strict=True):
                if holder.get(name) is view:
                    holder[name] = weight
            if self._device.type == "cuda":
                self._vacated[self._slot_of(block)].record(torch.cuda.current_stream(self._device))

    def _refilling(self, slot: int) -> contextlib.AbstractContextManager[object]:
        """The device may still be working with what the slot holds."""
        if self._device.type != "cuda":
            devices.synchronize(self._device)
            return contextlib.nullcontext()
        self._copying.wait_event(self._vacated[slot])
        return torch.cuda.stream(self._copying)

    def _slot_of(self, block: int) -> int:
        return block % len(self._slots)

    def _before_forward(self, block: int, *_: object) -> None:
        self.enter(block, backward=is_in_backward())
        self._first_node = torch._C._autograd._get_sequence_nr()

    def _after_forward(self, block: int, _module: object, _args: object, result: object) -> None:
        """Autograd runs the newest node first, so a block's follow each other, beginning with that of a result."""
        for output in tree_leaves(result) if torch.is_grad_enabled() else ():
            # A view that is changed in place gives way to its base.
            for tensor in (output, output._base) if isinstance(output, Tensor) else ():
                node: Any = None if tensor is None else tensor.grad_fn
                if node is not None and node._sequence_nr() >= self._first_node:
                    node.register_prehook(lambda _: self.enter(block, backward=True))

    def _open(self, ring: Tensor) -> int:
        files: dict[Any, int] = {}
        fields: list[int] = []
        for block, places in enumerate(self._places):
            for tensor, place in enumerate(places):
                start = 0
                for file, offset, nbytes in place.weight.extents:
                    fields += (block, files.setdefault(file, len(files)), offset, nbytes, tensor, start)
                    start += nbytes
        descriptors, paths = [each.descriptor for each in files], [str(each.path) for each in files]
        with _explaining_failures():
            return int(library.ops()._weights_open(descriptors, paths, fields, ring, len(self._slots)))


def stream_blocks(model: nn.Module) -> WeightStream:
    """Starts to stream those of its blocks that hold `StreamedWeight`s."""
    return WeightStream([block for block in repeated_blocks(model).values() if any(_places_in(block))])


def stream_of(model: nn.Module) -> WeightStream | None:
    hooks = (getattr(hook, "func", None) for module in model.modules() for hook in module._forward_pre_hooks.values())
    return next((each for hook in hooks if isinstance(each := getattr(hook, "__self__", None), WeightStream)), None)


def _places_in(block: nn.Module) -> Iterator[_Place]:
    for module in block.modules():
        for holder in (module._parameters, module._buffers):
            yield from (_Place(holder, name, each) for name, each in holder.items() if isinstance(each, StreamedWeight))


def _view(memory: Tensor, place: _Place) -> Tensor:
    """`data` has a version of its own, so autograd does not take the slot's refilling for a change to the weight."""
    weight = place.weight
    view = memory[: weight.nbytes].view(weight.dtype).view(weight.shape).data
    return nn.Parameter(view, requires_grad=False) if isinstance(weight, nn.Parameter) else view


def _close(handle: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child does not have the threads
        library.ops()._weights_close(handle)


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "memory" in str(error) or isinstance(error, torch.AcceleratorError):
            raise
        remedy = Phrase("restore that file, and start again; a run goes on from its last checkpoint")
        raise UsageError(f"the streamed weights can no longer be read: {error}", remedy) from None
