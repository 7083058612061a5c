"""Optimizer state on disk (docs/offload.md). A process's optimizers that name one folder share its file and buffer."""

import logging
import mmap
import os
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tinsmith.errors import Phrase, UsageError
from tinsmith.optim.offload_file import StateFile
from tinsmith.optim.state import Batch, Field, State, Store, Update

_logger = logging.getLogger(__name__)
# By process, folder and rank. A forked child has neither its parent's files nor their threads.
_files: weakref.WeakValueDictionary[tuple[int, Path, int], StateFile] = weakref.WeakValueDictionary()


class Offload(Store):
    """The file of an optimizer's state, as `optimizer.offload`.

    Attributes:
        path: The file's path.
        bytes_per_step: What the last step wrote to the disk, or before the first, what it will write.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._open_file: StateFile | None = _file_in(folder)
        self._sizes: Counter[int] = Counter()  # of its tensors
        self._written_before: int | None = None  # while a step runs
        self.path = self._file.path
        self.bytes_per_step = 0
        self._file.users.add(self)

    @property
    def _file(self) -> StateFile:
        if self._open_file is None:
            raise UsageError("this optimizer's file has been closed", "build a new optimizer to go on")
        return self._open_file

    def close(self) -> None:
        """Gives up the state now, and not when the optimizer is collected. The file goes with its last optimizer."""
        file, self._open_file = self._open_file, None
        if file is not None:
            file.users.discard(self)
            if not file.users:
                file.close()

    def reserve(self, fields: Sequence[Field]) -> None:
        added = Counter(field.nbytes + -field.nbytes % mmap.PAGESIZE for field in fields)  # each takes whole pages
        wanted = added.copy()
        for user in self._file.users:
            wanted.update(user._sizes)
        self._file.reserve(wanted)
        self._sizes += added
        self.bytes_per_step += sum(added.elements())

    def zeros(self, field: Field, device: torch.device) -> Tensor:
        return self._file.zeros(field)

    def holds(self, tensor: Tensor, device: torch.device) -> bool:
        return self._file.holds(tensor)

    def sync(self) -> None:
        self.end()  # a backward pass that raised has not
        if self._open_file is not None:
            self._file.sync()

    def begin(self, states: Sequence[State], *, backward: bool) -> None:
        self.end()
        if not self._file.piece_bytes:
            self._announce()
        self._file.begin(states, backward=backward)
        self._written_before = self._file.report().bytes_written

    def step(self, batch: Batch, update: Update) -> None:
        self._file.step(batch, update)

    def end(self) -> None:
        before, self._written_before = self._written_before, None
        if self._open_file is not None:
            self._file.end()
            if before is not None:
                self.bytes_per_step = self._file.report().bytes_written - before

    def _announce(self) -> None:
        # A warning, because nothing less is shown by default, and a Mac's SSD cannot be replaced once it is worn out.
        if not (total := sum(user.bytes_per_step for user in self._file.users)):
            return
        size = f"{total / 1e9:.2f} GB" if total >= 10**9 else f"{total / 1e6:.2f} MB"
        _logger.warning("The optimizer's state is in %s. Each step reads and writes %s.", self.path, size)
        if self._file.report().in_memory:
            _logger.warning("That folder is kept in memory (tmpfs), so this saves none; choose one on a disk.")


def _file_in(folder: str | os.PathLike[str]) -> StateFile:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(Phrase("{offload_dir} must be the path of a folder, or None; got {!r}", folder))
    in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    launched_as = os.environ.get("RANK", "")
    rank = torch.distributed.get_rank() if in_a_job else int(launched_as) if launched_as.isdecimal() else 0
    path = Path(folder).expanduser()
    key = os.getpid(), path.resolve(), rank
    file = _files.get(key)
    if file is None or not file.is_usable():
        _files[key] = file = StateFile(path, rank)
    return file
