"""Which weights a model was loaded from, so that its adapter can tell if it is later given others."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from tinsmith.models.files.tensor_files import checksums

_ATTRIBUTE = "_tinsmith_provenance"


@dataclass(frozen=True)
class Provenance:
    name: str  # an absolute path, or a name on the Hub
    revision: str | None  # the commit, for a model from the Hub
    fingerprint: str
    config: Any = None  # all of config.json, where the model in memory may be only its text part


def lasting_name(base: str) -> str:
    """What still names the model from another working directory."""
    return str(Path(base).resolve()) if Path(base).is_dir() else base


def fingerprint(files: Iterable[Path]) -> str:
    """A digest of each tensor's name, dtype, shape and bytes, however the tensors are spread over the files.

    It is part of the adapter record's format. It tells accidents, not forgeries, so the bytes go through CRC-32,
    which keeps up with a disk.
    """
    tensors = (each for path in files for each in checksums(path).items())
    lines = (f"{key} {dtype} {'x'.join(map(str, shape))} {crc:08x}\n" for key, (dtype, shape, crc) in tensors)
    return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()


def identify(name: str, files: list[Path], config: Any = None, known: str | None = None) -> Provenance:
    """The provenance of the weights of the model `name`. It reads these files, unless their digest is `known`."""
    # The Hub's client keeps a model's files in snapshots/COMMIT/.
    commits = [folder.name for path in files[:1] for folder in path.parents if folder.parent.name == "snapshots"]
    revision = commits[0] if commits and not Path(name).is_dir() else None
    return Provenance(lasting_name(name), revision, known or fingerprint(files), config)


def remember(model: nn.Module, provenance: Provenance) -> None:
    vars(model)[_ATTRIBUTE] = provenance


def provenance_of(model: nn.Module) -> Provenance | None:
    return vars(model).get(_ATTRIBUTE)
