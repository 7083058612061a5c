"""The list of what a run has written in its folder. Only a file on it, and unchanged, is ever removed or replaced."""

import hashlib
import json
import os
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tinsmith import durable
from tinsmith.messages import note

THREADS = 4  # one thread hashes more slowly than an SSD reads and writes
_TITLE = "# The files that Tinsmith wrote in this folder"
_DOUBTFUL = "-"  # in place of a digest: the name is the run's, but the contents may not be

Write = Callable[[Path], object]
_COMPONENT = (
    r"(?:unet|transformer|vae|scheduler|safety_checker|feature_extractor|image_encoder"
    r"|(?:text_encoder|tokenizer)(?:_2)?)"
)
_WHOLE_MODEL = r"config\.json|(?:diffusion_pytorch_)?model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?"
_ANY_MODEL = (
    r"(?:adapter|generation|preprocessor|scheduler|tokenizer)_config\.json"
    r"|(?:added_tokens|model_index|special_tokens_map|tinsmith_adapter|tokenizer|vocab)\.json"
    r"|(?:adapter_model|lycoris|pytorch_lora_weights)\.safetensors"
    r"|chat_template\.jinja|merges\.txt|(?:spiece|tokenizer)\.model"
)
_SAVING_SECONDS = 3600  # from a model's first file to the summary, at the most
_PNG_START_BYTES = 128
_PLOT_MARKS = (b"IHDR" + struct.pack(">II", 960, 540), b"Software\0Matplotlib")


def digest_of(path: Path) -> str | None:
    """None for anything but a plain file that can be read."""
    try:
        if path.is_symlink() or not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def digests_of(paths: Iterable[Path]) -> list[str | None]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(digest_of, paths))


def tell_of(renamed: Iterable[Path]) -> None:
    for path in renamed:
        note(f"what stood under the name {path.stem} was not as the run wrote it, so it is kept as {path}")


class WrittenFiles:
    """Lines of a SHA-256 and a path. Each is added before its file gets that name, and none is ever taken out."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.path = root / ".written"

    def exists(self) -> bool:
        with suppress(OSError), self.path.open("rb") as file:
            return file.read(len(_TITLE)) == _TITLE.encode()
        return False

    def write_file(self, path: Path, write: Write) -> None:
        """`write` is given another name, which does not end as `path` does."""
        partial = durable.aside(path)
        path.parent.mkdir(exist_ok=True)
        try:
            partial.touch()
            write(partial)
            durable.sync(partial)
            digests = self._add({path: partial})[path.relative_to(self._root)]
            if os.path.lexists(path) and digest_of(path) not in digests:
                tell_of([durable.keep(path)])
            partial.replace(path)
            durable.sync(path.parent)
        finally:
            durable.discard(partial)

    def write_folder(self, path: Path, write: Write) -> None:
        """A folder that exists is whole. It is directly in the run's."""
        partial = durable.aside(path)
        try:
            durable.begin_folder(path)
            write(partial)
            files = {path / each.relative_to(partial): each for each in partial.rglob("*") if each.is_file()}
            listed = [self._root / name for name in self._add(files) if name.parts[0] == path.name]
            tell_of(durable.finish_folder(path, self._own_files))
            # A loader would take an earlier model's weights for this one's.
            tell_of([durable.keep(each) for each in listed if each not in files and os.path.lexists(each)])
        finally:
            durable.discard(partial)

    def remove_folder(self, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            durable.remove_files(path, self._own_files(path))

    def remove_all(self) -> None:
        entries = self._read()
        durable.remove_files(self._root, [name for name in entries if digest_of(self._root / name) in entries[name]])
        self.path.unlink(missing_ok=True)

    def recover(self) -> None:
        tell_of(durable.recover(self._root, self._own_files))

    def _own_files(self, folder: Path) -> list[Path]:
        name = durable.usual_name(folder)
        listed = {each.relative_to(name): known for each, known in self._read().items() if each.parts[0] == name}
        # What lies behind a link to another folder was moved there by the user.
        files = [each for each in listed if not any((folder / parent).is_symlink() for parent in each.parents)]
        found = digests_of(folder / each for each in files)
        return [each for each, digest in zip(files, found, strict=True) if digest in listed[each]]

    def _add(self, files: dict[Path, Path]) -> dict[Path, set[str]]:
        """From the name that each file will have to the one that it has now. Returns the whole list."""
        if not self.path.exists():
            durable.write_text(self.path, f"{_TITLE}, format 1\n{self._unlisted()}")
        with self.path.open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write(self._lines(zip(files, digests_of(files.values()), strict=True)))
        durable.sync(self.path)
        return self._read()

    def _read(self) -> dict[Path, set[str]]:
        text = self.path.read_text("utf-8", "surrogateescape") if self.path.exists() else self._unlisted()
        entries = defaultdict(set)
        for line in text.split("\n"):
            digest, _, name = line.partition("  ")
            if (path := Path(name)).parts and not path.is_absolute() and ".." not in path.parts:
                entries[path].add(digest)
        return entries

    def _unlisted(self) -> str:
        return self._lines((path, digest_of(path) if is_sure else None) for path, is_sure in _files_by_name(self._root))

    def _lines(self, digests: Iterable[tuple[Path, str | None]]) -> str:
        """Each begins with its line break, so that a torn line spoils no other."""
        return "".join(f"\n{digest or _DOUBTFUL}  {path.relative_to(self._root)}" for path, digest in digests)


def _files_by_name(root: Path) -> Iterator[tuple[Path, bool]]:
    """For a run with no list, as one from an earlier version or a copy without dot files is.

    Yields the files that have a name which runs give, and whether each is surely as the run wrote it.
    """
    ended = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        if "tinsmith" in json.loads((summary := root / "summary.json").read_bytes())["versions"]:
            ended = summary.stat().st_mtime
            yield summary, True
    with suppress(OSError), (plot := root / "loss.png").open("rb") as file:
        start = file.read(_PNG_START_BYTES)
        yield plot, ended is not None and all(mark in start for mark in _PLOT_MARKS)
    with suppress(OSError):
        yield (settings := root / "settings.toml"), not re.search(rb"(?m)^\s*#", settings.read_bytes())
    yield from ((path, True) for path in root.glob(f"samples/step-{'[0-9]' * 6}.png"))
    for folder in (root / "final", root / "base"):
        names = _ANY_MODEL if (folder / "adapter_config.json").exists() else f"{_ANY_MODEL}|{_WHOLE_MODEL}"
        for path in (*folder.glob("*"), *folder.glob("*/*")):
            if re.fullmatch(f"(?:{_COMPONENT}/)?(?:{names})", path.relative_to(folder).as_posix()):
                yield path, ended is not None and 0 <= ended - path.lstat().st_mtime <= _SAVING_SECONDS
