"""A checkpoint's folder: its manifest and checksums, finding the last whole one, and pruning. See docs/runs.md."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tinsmith import durable
from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import note
from tinsmith.runs.written import digest_of, digests_of, tell_of

FORMAT_VERSION = 2
_MANIFEST = "checkpoint.json"
_CHECKSUMS = "SHA256SUMS"
_WHOLE = re.compile(r"step-([0-9]{8,})")
_CORE_FILE = re.compile(r"rank-[0-9]+-[0-9]{4,}\.safetensors|checkpoint\.json|SHA256SUMS")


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

    @property
    def revision(self) -> str | None:
        """The commit that the run began from, if its model is on the Hub."""
        return self.fingerprints.get("revision")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest


class DamagedCheckpointError(Exception):
    """A file of it is missing, or is not as it was written."""


def checkpoint_path(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"step-{step:08d}"


def finish_checkpoint(path: Path, manifest: Manifest, checksums: Mapping[str, str]) -> None:
    """Add the manifest to the files that stand aside of `path`, and give the folder its name.

    `checksums` are those of the tensors' files.
    """
    partial = durable.aside(path)
    names = sorted(each.relative_to(partial).as_posix() for each in partial.rglob("*"))
    others = {name: digest for name in names if name not in checksums and (digest := digest_of(partial / name))}
    text = (json.dumps(asdict(manifest), indent=1) + "\n").encode()
    (partial / _MANIFEST).write_bytes(text)
    sums = {_MANIFEST: hashlib.sha256(text).hexdigest(), **checksums, **others}
    (partial / _CHECKSUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sums.items()))
    tell_of(durable.finish_folder(path, _own_files))
    durable.sync(path.parent.parent)  # which may only just have got its folder of checkpoints


def prune_checkpoints(checkpoints: Path, step: int, keep: int) -> None:
    """After a good save of `step`. Any later ones were found damaged, or the run would have gone on from there."""
    found = newest_first(checkpoints)
    kept = [path for number, path in found if number <= step][:keep]
    for _, path in found:
        if path not in kept:
            _remove(path)


def recover_checkpoints(checkpoints: Path) -> None:
    """What a killed run left half written takes space that the next save needs."""
    tell_of(durable.recover(checkpoints, _own_files))
    for path in checkpoints.glob("step-*.partial"):  # as earlier versions named it
        _remove(path)


def _remove(path: Path) -> None:
    if not path.is_symlink():
        with suppress(OSError):
            durable.remove_files(path, _own_files(path))
            path.rmdir()


def _own_files(path: Path) -> list[Path]:
    """The core of a checkpoint, damaged or not, and whatever else is as its checksums say. Those come last."""
    listed: dict[str, str] = {}
    with suppress(OSError, ValueError):
        listed = checksums_of(path)
    others = [name for name in listed if not _CORE_FILE.fullmatch(name) and digest_of(path / name) == listed[name]]
    return list(map(Path, others + sorted(_core_files(path), key=lambda name: name == _CHECKSUMS)))


def _core_files(path: Path) -> list[str]:
    return [each.name for each in path.glob("*") if _CORE_FILE.fullmatch(each.name)]


def checksums_of(path: Path) -> dict[str, str]:
    lines = (line.split("  ", 1) for line in (path / _CHECKSUMS).read_text().splitlines())
    return {name: digest for digest, name in lines if not Path(name).is_absolute() and ".." not in Path(name).parts}


def is_checkpoint(path: Path) -> bool:
    """By its manifest, since other programs write a checkpoint.json too."""
    try:
        return {"format_version", "fingerprints", "tensors"} <= set(json.loads((path / _MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


def last_whole_checkpoint(checkpoints: Path) -> Checkpoint | None:
    found = newest_first(checkpoints)
    for _, path in found:
        try:
            return whole_checkpoint(path)
        except DamagedCheckpointError as error:
            note(f"warning: {path} is damaged, and is passed over ({error})")
    if found:
        raise UsageError(f"every checkpoint in {checkpoints} is damaged", Phrase("restore one, or give another {out}"))
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    values = json.loads((path / _MANIFEST).read_bytes())
    if (version := values["format_version"]) > FORMAT_VERSION:
        cause = f"{path} has run format version {version}, and this Tinsmith reads up to {FORMAT_VERSION}"
        raise UsageError(cause, "upgrade it")
    return Checkpoint(path, Manifest(**values))


def whole_checkpoint(path: Path) -> Checkpoint:
    """With its manifest and its tensors held against their checksums."""
    try:
        checkpoint, expected = read_checkpoint(path), checksums_of(path)
        names = [_MANIFEST, *{name for names in checkpoint.manifest.tensors.values() for name in names}]
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(error) from None
    for name, digest in zip(names, digests_of((path / name).resolve() for name in names), strict=True):
        if digest is None or digest != expected.get(name):
            raise DamagedCheckpointError(f"{name} does not match its checksum")
    return checkpoint


def newest_first(checkpoints: Path) -> list[tuple[int, Path]]:
    """A folder that was pruned but for the user's files is no checkpoint."""
    named = ((_WHOLE.fullmatch(path.name), path) for path in checkpoints.glob("*"))
    return sorted(((int(match[1]), path) for match, path in named if match and _core_files(path)), reverse=True)
