"""A file of optimizer state, and its buffer. csrc/disk/ moves the bytes, and this cuts the steps into pieces."""

import contextlib
import gc
import mmap
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tinsmith.errors import KernelUnavailableError, Phrase, UsageError
from tinsmith.native import library
from tinsmith.optim import shards
from tinsmith.optim.chunks import read_range, write_range
from tinsmith.optim.state import Batch, Field, State, Update, block_size, field_names, is_quantized, range_of

_LARGEST_BUFFER = 256 << 20
_SLOTS = 16  # of the buffer, as csrc/disk/stream.h has it
_LEAST_BUFFER = 4096 * mmap.PAGESIZE  # each slot must hold the codes for three pages of headers
_STATE_PER_BUFFER = 16
_SHARES_THE_BUFFER = ("cpu",)  # an MPS tensor has no address that the disk could write to


class _Report(NamedTuple):
    bytes_read: int
    bytes_written: int
    prefetch_misses: int  # pieces that were asked for when others had been prefetched
    direct: int
    in_memory: int


class FileBacked(Tensor):
    """A CPU tensor whose bytes are those of the optimizer's file. Views, copies and pickles of it are plain tensors.

    `.to(device)` leaves it where it is. accelerate and Lightning move an optimizer's whole state to the device that
    way, which is the peak that offloading is there to avoid. `.detach().to(device)` does make a copy.
    """

    __torch_function__ = cast(Any, torch._C._disabled_torch_function_impl)

    def to(self, *arguments: Any, **keywords: Any) -> Tensor:
        options = {name: value for name, value in keywords.items() if name != "copy"}
        _, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **options)
        if dtype in (None, self.dtype) and memory_format is None and not keywords.get("copy"):
            return self
        return self.detach().to(*arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


class StateFile:
    """Removed when it is closed or collected. Optimizers may share it: a step that begins ends the one before."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._handle = _open(folder, rank)
        self._finalizer = weakref.finalize(self, _close, self._handle, os.getpid())
        self.path = Path(library.ops()._offload_path(self._handle))
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # the `Offload` of each optimizer that shares it
        self.piece_bytes = 0  # until the first step
        self._reserved: Counter[int] = Counter()  # the sizes of the tensors that it has space for
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._staging: dict[torch.device, Tensor] = {}
        # While a step runs. The views keep what is prefetched from being freed and handed out again.
        self._prefetched: list[list[Tensor]] | None = None

    def close(self) -> None:
        self._finalizer()

    def is_usable(self) -> bool:
        """Whether it is open and in its folder, and no read or write has failed."""
        try:
            self.end()
        except OSError:
            return False
        return self._finalizer.alive and self.path.exists()

    def reserve(self, sizes: Counter[int]) -> None:
        """Makes sure of space for tensors of these sizes. What an earlier optimizer has left is used again."""
        with _as_usage_error(Phrase("free some space, choose another {offload_dir}, or lower {state_bits}")):
            library.ops()._offload_reserve(self._handle, list((sizes - self._reserved).elements()))
        self._reserved |= sizes

    def zeros(self, field: Field) -> Tensor:
        if 0 in field.shape:
            return torch.zeros(field.shape, dtype=field.dtype, device="cpu").as_subclass(FileBacked)
        with _as_usage_error("free some space: until a load or a change of width is done, the old state stays too"):
            memory: Tensor = library.ops()._offload_allocate(self._handle, field.nbytes)
        return memory.view(field.dtype).view(field.shape).detach().as_subclass(FileBacked)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.numel() == 0 or bool(library.ops()._offload_holds(self._handle, tensor))

    def sync(self) -> None:
        library.ops()._offload_lend(self._handle)

    def begin(self, states: Sequence[State], *, backward: bool) -> None:
        with self._lock:
            self.end()
            self._fit_buffer()
            pieces = [views for state in states for *_, views in self._pieces(self._tensors(state), state["bits"])]
            parts = [view for views in pieces for view in views]
            # The access order is a guess in backward, and with shards: those that exchange elements go first.
            guessed = backward or any(shards.is_distributed(value) for state in states for value in state.values())
            with _as_os_error():
                library.ops()._offload_begin(self._handle, parts, list(map(len, pieces)), guessed)
            self._prefetched = pieces

    def step(self, batch: Batch, update: Update) -> None:
        if not batch.variant.field_names:
            update(batch)
            return
        with self._lock:
            for member, weights in enumerate(batch.weights):
                for start, stop, views in self._pieces(batch.tensors(member), batch.variant.bits):
                    with self._loaded(views, batch.device) as tensors:
                        _step_piece(batch, member, start, min(stop, weights.numel()), tensors, update)

    def end(self) -> None:
        with self._lock:
            if not self.piece_bytes or not self._finalizer.alive:
                return
            with _as_os_error():
                library.ops()._offload_end(self._handle)
            self._prefetched = None

    def report(self) -> _Report:
        return _Report(*library.ops()._offload_report(self._handle))

    def _fit_buffer(self) -> None:
        size = _buffer_for(sum(size * count for size, count in self._reserved.items()))
        if size > self._buffer.numel():
            with torch.inference_mode(False):
                buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_initialized())
            self.piece_bytes = library.ops()._offload_attach(self._handle, buffer)
            self._buffer, self._staging = buffer, {}

    def _tensors(self, state: State) -> list[Tensor]:
        """This process's, in the file. One that the user has replaced, say by `.cuda()`, is brought back."""
        names = next((each for each in (field_names(state["bits"], n) for n in (2, 1)) if state.keys() >= {*each}), ())
        for name in names:
            tensor = state[name]
            if not shards.is_distributed(tensor) and not self.holds(tensor):
                with torch.inference_mode(False):
                    state[name] = self.zeros(Field(name, tensor.shape, tensor.dtype))
                state[name].copy_(tensor)
        return [shards.local(state[name]) for name in names]

    def _pieces(self, tensors: list[Tensor], bits: int) -> Iterator[tuple[int, int, list[Tensor]]]:
        """Ranges of elements whose state fits a slot of the buffer, and starts on a page in each of the tensors."""
        if not tensors or tensors[0].numel() == 0:
            return
        count = len(tensors[0]) * block_size(bits) if is_quantized(bits) else tensors[0].numel()
        grain = mmap.PAGESIZE // torch.int32.itemsize * block_size(bits) if is_quantized(bits) else mmap.PAGESIZE
        grain_bytes = grain * sum(tensor.nbytes for tensor in tensors) // count
        length = self.piece_bytes // grain_bytes * grain
        for start in range(0, count, length):
            yield start, min(start + length, count), range_of(tensors, bits, start, min(start + length, count))

    @contextlib.contextmanager
    def _loaded(self, views: list[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
        """The contents of these views of the file, on the device. Afterwards they are written back."""
        with _as_os_error():
            *starts, stop = library.ops()._offload_acquire(self._handle, views)
        host = on_device = self._buffer[starts[0] : stop]
        if device.type not in _SHARES_THE_BUFFER:
            if device not in self._staging:
                with torch.inference_mode(False):
                    self._staging[device] = torch.empty(self.piece_bytes, dtype=torch.uint8, device=device)
            on_device = self._staging[device][: len(host)].copy_(host)
        yield [
            on_device.narrow(0, start - starts[0], view.nbytes).view(view.dtype).view(view.shape)
            for start, view in zip(starts, views, strict=True)
        ]
        if on_device is not host:
            host.copy_(on_device)
        with _as_os_error():
            library.ops()._offload_release(self._handle)


def _step_piece(batch: Batch, member: int, start: int, stop: int, tensors: list[Tensor], update: Update) -> None:
    """Updates those elements of a member, whose state is in `tensors`."""
    whole, gradients = batch.weights[member], read_range(batch.gradients[member], start, stop)
    weights = whole if batch.variant.weights == torch.int8 else read_range(whole, start, stop)
    state = dict(zip(batch.variant.field_names, tensors, strict=True), step=batch.states[member]["step"])
    update(batch.part(member, weights, gradients, state, start))
    if not whole.is_contiguous():  # so the range may have been a copy
        write_range(whole, start, weights)


def buffer_bytes(state_bytes: int | None = None, *, host: bool = True) -> int:
    """The memory that streaming this much state takes, or at most: a slot on the device, and the buffer on the host."""
    size = _LARGEST_BUFFER if state_bytes is None else _buffer_for(state_bytes)
    return size // _SLOTS + (size if host else 0)


def _buffer_for(state_bytes: int) -> int:
    # A power of two, to which CUDA's pinned allocations are rounded up.
    return max(min(1 << (state_bytes // _STATE_PER_BUFFER).bit_length(), _LARGEST_BUFFER), _LEAST_BUFFER)


def _open(folder: Path, rank: int) -> int:
    try:
        ops = library.ops()
    except KernelUnavailableError as error:
        raise UsageError(Phrase("{offload_dir} needs Tinsmith's C++ library. {}", error)) from error
    with contextlib.suppress(RuntimeError):
        return int(ops._offload_open(str(folder), rank))
    gc.collect()  # an optimizer that nothing can reach may still hold the file
    with _as_usage_error(Phrase("give each run an {offload_dir} of its own, on a local disk")):
        return int(ops._offload_open(str(folder), rank))


def _close(handle: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child, such as a DataLoader's worker, has neither the file nor the threads
        library.ops()._offload_close(handle)


@contextlib.contextmanager
def _as_usage_error(remedy: str | Phrase) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UsageError(str(error), remedy) from None


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError(f"{error}. The optimizer's state is lost; resume from a checkpoint, on a sound disk") from None
