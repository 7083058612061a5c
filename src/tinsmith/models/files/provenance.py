"""What a model in memory knows of the files that it was loaded from."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from tinsmith.models.files.fingerprint import fingerprint

if TYPE_CHECKING:
    from tinsmith.models.files.stored_weights import StoredWeights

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


def identify(name: str, stored: "StoredWeights", config: Any = None) -> Provenance:
    """Reads all of the files."""
    # The Hub's client keeps a model's files in snapshots/COMMIT/.
    commits = [folder.name for path in stored.paths[:1] for folder in path.parents if folder.parent.name == "snapshots"]
    revision = commits[0] if commits and not Path(name).is_dir() else None
    return Provenance(lasting_name(name), revision, fingerprint(stored.paths), config)


def remember(model: nn.Module, provenance: Provenance) -> None:
    vars(model)[_ATTRIBUTE] = provenance


def provenance_of(model: nn.Module) -> Provenance | None:
    found: Provenance | None = vars(model).get(_ATTRIBUTE)
    return found
