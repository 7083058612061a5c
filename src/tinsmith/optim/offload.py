"""Optimizer state in a file (docs/offload.md). csrc/disk/ moves the bytes, and this cuts the steps into pieces."""

import contextlib
import gc
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.errors import KernelUnavailableError, UsageError
from tinsmith.native import library
from tinsmith.optim import shards
from tinsmith.optim.batch import Batch, Update
from tinsmith.optim.offload_tensor import FileBacked
from tinsmith.optim.ranges import Range, step_ranges
from tinsmith.optim.state import Field, State, block_size, field_names, is_packed, range_of
from tinsmith.optim.store import Store

_LARGEST_BUFFER = 256 << 20
_SLOTS = 16  # of the buffer, as csrc/disk/stream.h has it
_LEAST_BUFFER = 4096 * mmap.PAGESIZE  # each slot must hold the codes for three pages of headers
_STATE_PER_BUFFER = 16
_SHARES_THE_BUFFER = ("cpu",)  # an MPS tensor has no address that the disk could write to

_logger = logging.getLogger(__name__)


class _Report(NamedTuple):
    bytes_read: int
    bytes_written: int
    surprises: int  # pieces that were asked for when others had been read ahead
    direct: int
    in_memory: int


class Offload(Store):
    """`optimizer.offload`.

    Attributes:
        path: of the file.
        bytes_per_step: what the last step wrote to the disk, or before the first, what it will write.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._number = _open(folder)
        self._finalizer = weakref.finalize(self, _close, self._number, os.getpid())
        self.path = Path(library.ops()._offload_path(self._handle))
        self.bytes_per_step = 0
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._piece_bytes = 0
        self._staging: dict[torch.device, Tensor] = {}
        # While a step runs. The views keep what is read ahead from being freed and handed out again.
        self._expected: list[list[Tensor]] | None = None
        self._written_before = 0

    @property
    def _handle(self) -> int:
        if not self._finalizer.alive:
            raise UsageError("this optimizer's file has been closed; build a new optimizer to go on")
        return self._number

    def close(self) -> None:
        """Remove the file and free the folder now, rather than when the optimizer is collected. No step can follow."""
        self._finalizer()

    def reserve(self, fields: Sequence[Field]) -> None:
        sizes = list(map(_bytes_of, fields))
        with _as_usage_error("free some space, choose another offload_dir, or lower state_bits"):
            library.ops()._offload_reserve(self._handle, sizes)
        self.bytes_per_step += sum(size + -size % mmap.PAGESIZE for size in sizes)

    def zeros(self, field: Field, device: torch.device) -> Tensor:
        if 0 in field.shape:
            return super().zeros(field, torch.device("cpu")).as_subclass(FileBacked)
        with _as_usage_error("free some space: until a load or a change of width is done, the old state stays too"):
            memory: Tensor = library.ops()._offload_allocate(self._handle, _bytes_of(field))
        return memory.view(field.dtype).view(field.shape).detach().as_subclass(FileBacked)

    def holds(self, tensor: Tensor, device: torch.device) -> bool:
        return tensor.numel() == 0 or bool(library.ops()._offload_holds(self._handle, tensor))

    def lend(self) -> None:
        self.end()  # a backward pass that raised has not
        if self._finalizer.alive:
            library.ops()._offload_lend(self._handle)

    def begin(self, states: Sequence[State], *, backward: bool) -> None:
        with self._lock:
            self.end()
            if not self._piece_bytes:
                self._announce()
            self._fit_buffer()
            pieces = [views for state in states for *_, views in self._pieces(self._tensors(state), state["bits"])]
            parts = [view for views in pieces for view in views]
            # Shards that trade elements between processes go first.
            guessed = backward or any(shards.is_distributed(value) for state in states for value in state.values())
            with _as_os_error():
                library.ops()._offload_begin(self._handle, parts, list(map(len, pieces)), guessed)
            self._expected, self._written_before = pieces, self._report().bytes_written

    def step(self, batch: Batch, update: Update) -> None:
        if not batch.variant.field_names:
            update(batch)
            return
        with self._lock:
            for member, weights in enumerate(batch.weights):
                for start, stop, views in self._pieces(batch.tensors(member), batch.variant.bits):
                    with self._borrowed(views, batch.device) as tensors:
                        step_ranges(batch, [Range(member, start, min(stop, weights.numel()), tensors)], update)

    def end(self) -> None:
        with self._lock:
            if not self._piece_bytes or not self._finalizer.alive:
                return
            with _as_os_error():
                library.ops()._offload_end(self._handle)
            if self._expected is not None:
                self._expected, self.bytes_per_step = None, self._report().bytes_written - self._written_before

    def _report(self) -> _Report:
        return _Report(*library.ops()._offload_report(self._handle))

    def _announce(self) -> None:
        # A warning, because nothing less is shown by default, and a Mac's SSD cannot be replaced once it is worn out.
        large = self.bytes_per_step >= 10**9
        size = f"{self.bytes_per_step / 1e9:.2f} GB" if large else f"{self.bytes_per_step / 1e6:.2f} MB"
        _logger.warning("The optimizer's state is in %s. Each step reads and writes %s.", self.path, size)
        if self._report().in_memory:
            _logger.warning("That folder is kept in memory (tmpfs), so this saves none; choose one on a disk.")

    def _fit_buffer(self) -> None:
        size = _buffer_for(self.bytes_per_step)
        if size > self._buffer.numel():
            with torch.inference_mode(False):
                buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_initialized())
            self._piece_bytes = library.ops()._offload_attach(self._handle, buffer)
            self._buffer, self._staging = buffer, {}

    def _tensors(self, state: State) -> list[Tensor]:
        """This process's, in the file. One that the user has replaced, say by `.cuda()`, is brought back."""
        names = next((each for each in (field_names(state["bits"], n) for n in (2, 1)) if state.keys() >= {*each}), ())
        for name in names:
            tensor = state[name]
            if not shards.is_distributed(tensor) and not self.holds(tensor, tensor.device):
                with torch.inference_mode(False):
                    state[name] = self.zeros(Field(name, tensor.shape, tensor.dtype), tensor.device)
                state[name].copy_(tensor)
        return [shards.local(state[name]) for name in names]

    def _pieces(self, tensors: list[Tensor], bits: int) -> Iterator[tuple[int, int, list[Tensor]]]:
        """Ranges of elements whose state fits a slot of the buffer, and starts on a page in each of the tensors."""
        if not tensors or tensors[0].numel() == 0:
            return
        count = len(tensors[0]) * block_size(bits) if is_packed(bits) else tensors[0].numel()
        grain = mmap.PAGESIZE // torch.int32.itemsize * block_size(bits) if is_packed(bits) else mmap.PAGESIZE
        grain_bytes = grain * sum(tensor.nbytes for tensor in tensors) // count
        length = self._piece_bytes // grain_bytes * grain
        for start in range(0, count, length):
            yield start, min(start + length, count), range_of(tensors, bits, start, min(start + length, count))

    @contextlib.contextmanager
    def _borrowed(self, views: list[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
        """The contents of these views of the file, on the device. Afterwards they are written back."""
        with _as_os_error():
            *starts, stop = library.ops()._offload_acquire(self._handle, views)
        host = near = self._buffer[starts[0] : stop]
        if device.type not in _SHARES_THE_BUFFER:
            if device not in self._staging:
                with torch.inference_mode(False):
                    self._staging[device] = torch.empty(self._piece_bytes, dtype=torch.uint8, device=device)
            near = self._staging[device][: len(host)].copy_(host)
        yield [
            near.narrow(0, start - starts[0], view.nbytes).view(view.dtype).view(view.shape)
            for start, view in zip(starts, views, strict=True)
        ]
        if near is not host:
            host.copy_(near)
        with _as_os_error():
            library.ops()._offload_release(self._handle)


def buffer_bytes(state_bytes: int | None = None, *, host: bool = True) -> int:
    """The memory that streaming this much state takes, or at most: a slot on the device, and the buffer on the host."""
    size = _LARGEST_BUFFER if state_bytes is None else _buffer_for(state_bytes)
    return size // _SLOTS + (size if host else 0)


def _buffer_for(state_bytes: int) -> int:
    # A power of two, to which CUDA's pinned allocations are rounded up.
    return max(min(1 << (state_bytes // _STATE_PER_BUFFER).bit_length(), _LARGEST_BUFFER), _LEAST_BUFFER)


def _bytes_of(field: Field) -> int:
    return prod(field.shape) * field.dtype.itemsize


def _open(folder: str | os.PathLike[str]) -> int:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(f"offload_dir must be the path of a folder, or None for state in memory; got {folder!r}")
    try:
        ops = library.ops()
    except KernelUnavailableError as error:
        raise UsageError(f"offload_dir needs Tinsmith's C++ library. {error}") from error
    in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    launched_as = os.environ.get("RANK", "")
    rank = torch.distributed.get_rank() if in_a_job else int(launched_as) if launched_as.isdecimal() else 0
    path = str(Path(folder).expanduser())
    with contextlib.suppress(RuntimeError):
        return int(ops._offload_open(path, rank))
    gc.collect()  # an optimizer that nothing can reach may still hold the file
    with _as_usage_error("give each run and each optimizer an offload_dir of its own, on a local disk"):
        return int(ops._offload_open(path, rank))


def _close(handle: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child, such as a DataLoader's worker, has neither the file nor the threads
        library.ops()._offload_close(handle)


@contextlib.contextmanager
def _as_usage_error(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UsageError(f"{error}; {remedy}") from None


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError(f"{error}. The optimizer's state is lost; resume from a checkpoint, on a sound disk") from None
