"""A checkpoint's folder: its manifest and checksums, finding the last whole one, and pruning. See docs/runs.md."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tinsmith import durable
from tinsmith.errors import UsageError
from tinsmith.training.notes import note

FORMAT_VERSION = 1
THREADS = 4  # one thread hashes more slowly than an SSD reads and writes
_MANIFEST = "checkpoint.json"
_CHECKSUMS = "SHA256SUMS"
_WHOLE = re.compile(r"step-([0-9]+)")
_OURS = re.compile(r"step-[0-9]+(\.partial|\.old)?")


@dataclass(frozen=True)
class Manifest:
    step: int
    skips_in_a_row: int
    held_out_loss_before: float | None
    options: dict[str, Any]
    fingerprints: dict[str, str]
    tensors: dict[str, list[str]]  # the files whose pieces, laid end to end along the first axis, make each tensor
    state: dict[str, dict[str, int]]  # the numbers in each parameter's optimizer state
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest


def checkpoint_path(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"step-{step:08d}"


def finish_checkpoint(path: Path, manifest: Manifest, checksums: Mapping[str, str]) -> None:
    """Add the manifest to the tensor files that stand aside of `path`, and give the folder its name."""
    text = (json.dumps(asdict(manifest), indent=1) + "\n").encode()
    (durable.aside(path) / _MANIFEST).write_bytes(text)
    sums = {_MANIFEST: hashlib.sha256(text).hexdigest(), **checksums}
    (durable.aside(path) / _CHECKSUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sums.items()))
    durable.finish_folder(path)
    durable.sync(path.parent.parent)  # which may only just have got its folder of checkpoints


def prune_checkpoints(checkpoints: Path, step: int, keep: int) -> None:
    """After a good save of `step`. Any later ones were found damaged, or the run would have gone on from there."""
    kept = [path for number, path in newest_first(checkpoints) if number <= step][:keep]
    for path in checkpoints.iterdir():
        if _OURS.fullmatch(path.name) and path not in kept:
            shutil.rmtree(path, ignore_errors=True)


def last_whole_checkpoint(checkpoints: Path) -> Checkpoint | None:
    found = newest_first(checkpoints)
    for _, path in found:
        try:
            checkpoint = read_checkpoint(path)
            _verify(checkpoint)
        except UsageError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            note(f"warning: {path} is damaged, and is passed over ({error})")
        else:
            return checkpoint
    if found:
        raise UsageError(f"every checkpoint in {checkpoints} is damaged; restore one, or start anew with another --out")
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    values = json.loads((path / _MANIFEST).read_bytes())
    if (version := values["format_version"]) > FORMAT_VERSION:
        raise UsageError(
            f"{path} has run format version {version}, and this Tinsmith reads up to {FORMAT_VERSION}; upgrade it"
        )
    return Checkpoint(path, Manifest(**values))


def _verify(checkpoint: Checkpoint) -> None:
    lines = (checkpoint.path / _CHECKSUMS).read_text().splitlines()
    expected = {name: digest for digest, name in map(str.split, lines)}

    def check(name: str) -> None:
        with (checkpoint.path / Path(name).name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected.get(name) or name != Path(name).name:
                raise ValueError(f"{name} does not match its checksum")

    check(_MANIFEST)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(check, {name for names in checkpoint.manifest.tensors.values() for name in names}))


def newest_first(checkpoints: Path) -> list[tuple[int, Path]]:
    named = ((_WHOLE.fullmatch(path.name), path) for path in checkpoints.glob("*"))
    return sorted(((int(match[1]), path) for match, path in named if match), reverse=True)
