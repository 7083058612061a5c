"""Writes tensors as safetensors shards, each read back and compared before the next is gathered."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tinsmith.models.files.stored_weights import StoredWeights

# A shard is held in memory. An eighth of a 16-bit model is half of what it takes as NF4.
_SHARDS = 8
_LEAST_SHARD_BYTES = 1 << 27
_MOST_SHARD_BYTES = 1 << 31


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], total_bytes: int, stem: str = "model") -> None:
    """In the layout of transformers and diffusers: one file, or numbered ones with an index."""
    limit = min(max(total_bytes // _SHARDS, _LEAST_SHARD_BYTES), _MOST_SHARD_BYTES)
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        shards.append(list(held))
        _write_checked(folder / f"{stem}-{len(shards)}", held)

    for name, tensor in tensors:
        if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > limit:
            flush()
        held[name] = tensor
        size += tensor.nbytes
        del tensor  # or it would outlive its shard
    flush()

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"{stem}-{number}").rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2, sort_keys=True)
        (folder / f"{stem}.safetensors.index.json").write_text(index + "\n", encoding="utf-8")


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """With the mode that the umask gives, where safetensors lets only the owner read."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # a full disk, for one
        raise OSError(str(error)) from error
    path.chmod(mode)


def _write_checked(path: Path, tensors: dict[str, Tensor]) -> None:
    """Empties `tensors`."""
    try:
        save_tensors(tensors, path)
        written = StoredWeights([path])
        # The smallest first: by the time that the largest is there twice, the others are gone.
        for name in sorted(tensors, key=lambda name: tensors[name].nbytes):
            if name not in written.shapes or not torch.equal(_bytes(written.read(name)), _bytes(tensors.pop(name))):
                raise OSError(f"{name} did not read back as it was written")
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _bytes(tensor: Tensor) -> Tensor:
    """NaN is unequal to itself."""
    return tensor.reshape(-1).view(torch.uint8)
