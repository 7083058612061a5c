"""The list of what a run has written in its folder. Only a file on it, and unchanged, is ever removed or replaced."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tinsmith import durable
from tinsmith.messages import note
from tinsmith.runs.unlisted import files_of_a_run

THREADS = 4  # one thread hashes more slowly than an SSD reads and writes
_TITLE = "# The files that Tinsmith wrote in this folder"
_DOUBTFUL = "-"  # in place of a digest: the name is the run's, but the contents may not be

Write = Callable[[Path], object]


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
        found = files_of_a_run(self._root)
        return self._lines((path, digest_of(path) if is_sure else None) for path, is_sure in found)

    def _lines(self, digests: Iterable[tuple[Path, str | None]]) -> str:
        """Each begins with its line break, so that a torn line spoils no other."""
        return "".join(f"\n{digest or _DOUBTFUL}  {path.relative_to(self._root)}" for path, digest in digests)
