"""A run's weights and optimizer state, to a checkpoint and back. Neither way holds a second copy of them."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from tinsmith import durable
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note
from tinsmith.models.files.tensor_files import save_tensors
from tinsmith.ops.quantization.trainable import as_stored
from tinsmith.runs.checkpoint import Checkpoint, Manifest, checkpoint_path, finish_checkpoint, prune_checkpoints
from tinsmith.runs.resume import Run, portable_options
from tinsmith.runs.written import THREADS, Write
from tinsmith.training.sharding import is_sharded, own_part, own_rows

_PROMPTING = "prompting"
_REMEDY = "make room there"
_FILE_BYTES = 512 << 20


@dataclass
class Position:
    """All that a run needs besides its tensors: rows, rates and dropout follow from the step's number."""

    step: int = 0
    skips_in_a_row: int = 0
    held_out_loss_before: float | None = None


class Saver:
    def __init__(
        self,
        run: Run,
        parameters: Mapping[str, nn.Parameter],
        fingerprints: dict[str, str],
        prompting: Mapping[str, Any] | None = None,
        save_model: Write | None = None,
        others: Mapping[str, Tensor] | None = None,
    ) -> None:
        """With `save_model`, each checkpoint is a model's folder as well. It keeps the `others` under their names."""
        self._run, self._parameters, self._fingerprints = run, parameters, fingerprints
        self._metadata = {_PROMPTING: json.dumps(prompting)} if prompting else {}
        self._save_model, self._others = save_model, dict(others or {})
        self._saved_at = time.monotonic()
        self.saved_step = run.checkpoint.manifest.step if run.checkpoint else None

    def is_due(self, step: int) -> bool:
        """By this process's own clock."""
        steps, minutes = self._run.settings.save_every, self._run.settings.save_minutes
        return bool(steps and step % steps == 0) or 0 < minutes <= (time.monotonic() - self._saved_at) / 60

    def save(self, optimizer: Optimizer, position: Position) -> None:
        """If the disk does not take the checkpoint, all processes raise the reason, and older ones stay."""
        if not self._run.settings.keep_checkpoints or position.step == self.saved_step:
            return
        try:
            self._write(optimizer, position)
        except UsageError:
            # Only now has every process stopped writing.
            self._run.processes.on_main(self._run.folder.recover)
            raise
        finally:
            self._saved_at = time.monotonic()
        self.saved_step = position.step

    def _write(self, optimizer: Optimizer, position: Position) -> None:
        run, folder, processes = self._run, self._run.folder, self._run.processes
        path = checkpoint_path(folder.checkpoints, position.step)
        partial = durable.aside(path)
        tensors, numbers = self._contents(optimizer)
        own = {name: own_part(tensor) for name, tensor in tensors.items() if processes.is_main or is_sharded(tensor)}

        def begin() -> None:
            with folder.writing(remedy=_REMEDY):
                durable.sync(folder.metrics)  # the log must never end before the checkpoint
                durable.begin_folder(path)
                folder.require_space(sum(tensor.nbytes for tensor in tensors.values()), "a checkpoint")

        def write() -> tuple[dict[str, str], dict[str, str]]:
            with folder.writing(remedy=_REMEDY):
                written = write_tensors(partial, f"rank-{processes.rank}", own, self._metadata)
                for file in written[1]:
                    durable.sync(partial / file)
                return written

        def finish() -> None:
            pieces = {name: [files[name] for files, _ in written if name in files] for name in tensors}
            options = portable_options(run.settings)
            manifest = Manifest(
                **vars(position), options=options, fingerprints=self._fingerprints, tensors=pieces, state=numbers
            )
            with folder.writing(remedy=_REMEDY):
                if self._save_model:
                    self._save_model(partial)
                finish_checkpoint(path, manifest, {file: each for _, sums in written for file, each in sums.items()})
                prune_checkpoints(folder.checkpoints, position.step, run.settings.keep_checkpoints)

        processes.on_main(begin)
        written = processes.each(write)
        processes.on_main(finish)
        note(f"saved {path}")

    def _contents(self, optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, dict[str, int]]]:
        optimizer.state_dict()  # copies nothing, but brings state that is kept on disk up to date
        tensors: dict[str, Tensor] = {}
        numbers: dict[str, dict[str, int]] = defaultdict(dict)
        for name, parameter in self._parameters.items():
            tensors[f"weight/{name}"] = as_stored(parameter)
            for field, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"state/{name}/{field}"] = value
                else:
                    numbers[name][field] = value
        return tensors | self._others, dict(numbers)


def restore(checkpoint: Checkpoint, parameters: Mapping[str, nn.Parameter], optimizer: Any) -> Position:
    """One parameter at a time, from files that are mapped only for that long."""
    manifest = checkpoint.manifest
    restore_weights(checkpoint, parameters)
    fields = defaultdict(list)
    for key in manifest.tensors:
        owner, _, field = key.rpartition("/")
        fields[owner].append(field)
    for name, parameter in parameters.items():
        if name in manifest.state:
            state = {field: _read(checkpoint, f"state/{name}/{field}") for field in fields[f"state/{name}"]}
            with torch.no_grad():
                optimizer._load_parameter_state(parameter, manifest.state[name] | state)
            del state
    return Position(manifest.step, manifest.skips_in_a_row, manifest.held_out_loss_before)


@torch.no_grad()
def restore_weights(checkpoint: Checkpoint, parameters: Mapping[str, nn.Parameter]) -> None:
    saved = {name.removeprefix("weight/") for name in checkpoint.manifest.tensors if name.startswith("weight/")}
    if strangers := saved ^ parameters.keys():
        raise _other_model(checkpoint, f"only one of them trains {min(strangers)}")
    for name, trained in parameters.items():
        weight, parameter = _read(checkpoint, f"weight/{name}"), as_stored(trained)
        if weight.shape != parameter.shape:
            raise _other_model(checkpoint, f"{name} was {list(weight.shape)} and is {list(parameter.shape)}")
        own_part(parameter).copy_(own_rows(weight, parameter))
        del weight


def read_others(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, Tensor]:
    return {name: _read(checkpoint, name) for name in names if name in checkpoint.manifest.tensors}


def prompting_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The task's `prompting`. Checkpoints of earlier versions have none."""
    with safe_open(checkpoint.path / next(iter(checkpoint.manifest.tensors.values()))[0], "pt") as opened:
        return dict(json.loads((opened.metadata() or {}).get(_PROMPTING, "{}")))


def _read(checkpoint: Checkpoint, name: str) -> Tensor:
    pieces: list[Tensor] = []
    for file in checkpoint.manifest.tensors[name]:
        with safe_open(checkpoint.path / file, "pt") as opened:
            pieces.append(opened.get_tensor(name))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _other_model(checkpoint: Checkpoint, difference: str) -> UsageError:
    cause = Phrase("{model} is not that of {}: {}", checkpoint.path, difference)
    return UsageError(cause, "give the one that the run began with")


def write_tensors(
    folder: Path, stem: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """Write safetensors files. Return each tensor's file, and each file's SHA-256."""
    files: dict[str, dict[str, Tensor]] = {}
    size = 0
    # The widest first, so that each is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        files.setdefault(f"{stem}-{size // _FILE_BYTES:04d}.safetensors", {})[name] = tensor
        size += tensor.nbytes
    with ThreadPoolExecutor(THREADS) as pool:
        digests = pool.map(save_tensors, files.values(), [folder / file for file in files], repeat(metadata))
        return {name: file for file in files for name in files[file]}, dict(zip(files, digests, strict=True))
