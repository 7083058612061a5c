"""Finding a model's folder, and its JSON files. This module is light."""

import json
import os
from pathlib import Path
from typing import Any

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import first_line


def local_folder(name: str | os.PathLike[str]) -> Path | None:
    """The folder that `name` is, or its final/ if it is a run's. None for a name on the Hub."""
    # Unlike pathlib's, these functions raise neither for an unknown user nor for a folder that cannot be searched.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    return next((each for each in (path / "final", path) if name and os.path.isdir(each)), None)  # noqa: PTH112


def read_json(path: Path, remedy: str | Phrase = "restore it from a copy") -> dict[str, Any]:
    """The object in a file. Anything else is a `UsageError`."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({first_line(error)})", remedy) from None


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
