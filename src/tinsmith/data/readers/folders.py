"""Which files of a folder are data."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tinsmith.data.options import DataOptions
from tinsmith.data.readers.files import ACCEPTED, FORMATS, suffix_of
from tinsmith.errors import Phrase, UsageError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict))(\..*)?", re.IGNORECASE)
# Those, and what `datasets` keeps beside the files that it saves.
_OF_SAVED_DATA = re.compile(rf"(?i:{_ABOUT.pattern})|state\.json|cache-\w+\.arrow")
_LISTED_FILES = 5


def files_in(folder: Path, options: DataOptions) -> tuple[list[Path], list[Path], list[str]]:
    """The files to train on and those for validation, in the same order on every system, and notes on the others."""
    # macOS may store an accent as a character of its own.
    found = sorted(walk(folder), key=lambda path: unicodedata.normalize("NFC", path.as_posix()))
    notes: list[str] = []

    def without(paths: list[Path], unwanted: list[Path], why: str | Phrase) -> list[Path]:
        notes.extend(left_out(folder, unwanted, why))
        dropped = set(unwanted)
        return [path for path in paths if path not in dropped]

    files = without(found, list(filter(_is_run, found)), "as the folders of runs")
    # Unlike pathlib's, this check does not raise on a path that cannot be searched; reading it then tells why.
    files = without(files, [path for path in files if os.path.isdir(path)], "as links to folders")  # noqa: PTH112
    if not options.data_format:
        unknown = [path for path in files if suffix_of(path) not in FORMATS]
        files = without(files, unknown, Phrase("as of no known kind (see {data_format})"))
    saved = {path.parent for path in files if path.name == "dataset_info.json"}
    about = [path for path in files if (_OF_SAVED_DATA if path.parent in saved else _ABOUT).fullmatch(path.name)]
    if len(about) < len(files):
        files = without(files, about, "as being about the data")
    validation = []
    if options.data_split:
        wanted = set(_words(options.data_split))
        others = [path for path in files if not wanted <= set(_words(path.relative_to(folder).as_posix()))]
        files = without(files, others, Phrase("as not named for {data_split}"))
    else:
        splits = dict(zip(files, _splits_of([path.relative_to(folder) for path in files]), strict=True))
        validation = [path for path in files if splits[path] == "validation"]
        tests = [path for path in files if splits[path] == "test"]
        files = without([path for path in files if splits[path] != "validation"], tests, "as a test split")
    if not files:
        raise UsageError("; ".join([f"{folder} is a folder with no data", *notes]), f"put into it {ACCEPTED}")
    return files, validation, notes


def left_out(folder: Path, paths: list[Path], why: str | Phrase) -> list[str]:
    """A note on these files, if there are any."""
    names = [path.relative_to(folder).as_posix() for path in paths[:_LISTED_FILES]]
    names += ["..."] * (len(paths) > _LISTED_FILES)
    return [f"left out {len(paths):,} of the folder's files, {why}: {', '.join(names)}"] if paths else []


def _words(name: str) -> list[str]:
    """Those of TrainData and trainset are two each."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=(set|data)(?![a-z]))", " ", parted))


def _splits_of(paths: list[Path]) -> list[str]:
    """A word such as "test" names a split only beside a file for training, and only as a label: not in a title.

    It is a label at either end of a name without spaces, or where the training file's name differs in nothing else.
    """
    names = [[*path.parent.parts, path.name[: path.name.lower().rfind(suffix_of(path))]] for path in paths]
    words = [_words("/".join(parts)) for parts in names]
    # The outermost folder that names a split decides.
    in_parts = [({_SPLITS[word] for word in _words(part) if word in _SPLITS} for part in parts) for parts in names]
    named = [next(filter(None, each), set()) for each in in_parts]
    rests = [tuple(word for word in each if word not in _SPLITS) for each in words]
    ends = [[each for part in parts if " " not in part and (each := _words(part))] for parts in names]
    is_label = [any(each[0] in _SPLITS or each[-1] in _SPLITS for each in parts) for parts in ends]
    training = [place for place, splits in enumerate(named) if "train" in splits]
    has_label, training_rests = any(is_label[place] for place in training), {rests[place] for place in training}
    found = []
    for splits, rest, labelled, own in zip(named, rests, is_label, words, strict=True):
        is_split = (has_label and labelled) or rest in training_rests or own == ["validation"]
        is_other = is_split and splits and "train" not in splits
        found.append(("test" if "test" in splits else "validation") if is_other else "train")
    return found if "train" in found else ["train"] * len(found)


def walk(folder: Path) -> Iterator[Path]:
    """Everything below `folder` that is not hidden, in no order. A run's folder stands for all that it holds."""
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "~$", "__MACOSX"))]
    except OSError as error:
        raise UsageError(f"cannot read {folder} ({error.strerror})", "check its permissions") from None
    for entry in entries:
        # A link to a folder could lead in a circle.
        path = Path(entry.path)
        yield from walk(path) if entry.is_dir(follow_symlinks=False) and not _is_run(path) else [path]


def _is_run(path: Path) -> bool:
    """A run may lie in the folder of its own data, which must be the same when the run is resumed."""
    log, *others = (os.path.lexists(path / name) for name in ("metrics.jsonl", "settings.toml", "summary.json"))
    return log and any(others)
