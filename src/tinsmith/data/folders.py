"""Which files of a folder are data."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tinsmith.data.files import ACCEPTED, FORMATS, suffix_of
from tinsmith.data.options import DataOptions
from tinsmith.errors import UsageError

_OTHER_SPLITS = {"test", "valid", "validation", "val", "dev", "eval"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict))(\..*)?", re.IGNORECASE)
_LISTED_FILES = 5


def files_in(folder: Path, options: DataOptions) -> tuple[list[Path], list[str]]:
    """The files to read, in an order that is the same on every system, and notes on the others."""
    # macOS may store an accent as a character of its own.
    found = sorted(walk(folder), key=lambda path: unicodedata.normalize("NFC", path.as_posix()))
    notes: list[str] = []

    def without(paths: list[Path], unwanted: list[Path], why: str) -> list[Path]:
        if unwanted:
            names = [path.relative_to(folder).as_posix() for path in unwanted[:_LISTED_FILES]]
            more = ", ..." * (len(unwanted) > _LISTED_FILES)
            notes.append(f"left out {len(unwanted):,} of the folder's files, {why}: {', '.join(names)}{more}")
        dropped = set(unwanted)
        return [path for path in paths if path not in dropped]

    def words(path: Path) -> set[str]:
        return set(re.split(r"[^a-z]+", path.relative_to(folder).as_posix().lower()))

    files = without(found, list(filter(_is_run, found)), "as the folders of runs")
    # Unlike pathlib's, this check does not raise on a path that cannot be searched; reading it then tells why.
    files = without(files, [path for path in files if os.path.isdir(path)], "as links to folders")  # noqa: PTH112
    if not options.data_format:
        unknown = [path for path in files if suffix_of(path) not in FORMATS]
        files = without(files, unknown, "as of no known kind (see --data-format)")
    about = [path for path in files if _ABOUT_THE_DATA.fullmatch(path.name)]
    if len(about) < len(files):
        files = without(files, about, "as being about the data")
    if options.data_split:
        wanted = set(re.split(r"[^a-z]+", options.data_split.lower())) - {""}
        files = without(files, [path for path in files if not wanted <= words(path)], "as not named for --data-split")
    elif any("train" in words(path) for path in files):
        others = [path for path in files if "train" not in words(path) and words(path) & _OTHER_SPLITS]
        files = without(files, others, "as named for other splits than train (see --data-split)")
    if not files:
        raise UsageError("; ".join([f"{folder} is a folder with no data", *notes]) + f". Put into it {ACCEPTED}")
    return files, notes


def walk(folder: Path) -> Iterator[Path]:
    """Everything below `folder` that is not hidden, in no order. A run's folder stands for all that it holds."""
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "~$", "__MACOSX"))]
    except OSError as error:
        raise UsageError(f"cannot read {folder} ({error.strerror}); check its permissions") from None
    for entry in entries:
        # A link to a folder could lead in a circle.
        path = Path(entry.path)
        yield from walk(path) if entry.is_dir(follow_symlinks=False) and not _is_run(path) else [path]


def _is_run(path: Path) -> bool:
    """With `--data .` a run lies among its own data, which must be the same when the run is resumed."""
    log, *others = (os.path.lexists(path / name) for name in ("metrics.jsonl", "settings.toml", "summary.json"))
    return log and any(others)
