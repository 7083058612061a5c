"""One file of data: what kind it is, and its bytes or its text."""

import codecs
import hashlib
import io
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from tinsmith.data.errors import InputError, RecordError, WrongKindError, located
from tinsmith.data.json_values import STARTS_AS_JSON
from tinsmith.data.options import DataOptions
from tinsmith.data.records.layouts import layouts_of
from tinsmith.errors import Phrase, UsageError

Values = Iterator[tuple[int, Any]]  # what a reader yields: a line, and its value or else a `RecordError`

FORMATS = {
    **dict.fromkeys(("", ".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".xlsx": "xlsx",
    ".arrow": "arrow",
}
ACCEPTED = "text (.txt, .md), JSON (.json, .jsonl), a table (.csv, .tsv, .xlsx) or Parquet, compressed or not"
_CHUNK_CHARACTERS = 1 << 17
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
_PARQUET_MAGIC = b"PAR1\x15"
_OTHER_MAGICS = {
    b"PK\x03\x04": ("a zip archive or an office document", "unpack it, or export it as CSV or text"),
    b"%PDF-": ("a PDF", "export it as text"),
    b"{\\rtf": ("rich text", "save it as plain text (in TextEdit: Format, Make Plain Text)"),
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the data with: git lfs pull"),
}
_DELIMITER = re.compile(r'"?[,;\t]"?')
_UNDECODABLE = "tinsmith.undecodable"


def _as_zero(error: UnicodeError) -> tuple[str, int]:
    """Undecodable bytes become a zero, which no text holds, and their value. The text before tells their line."""
    assert isinstance(error, UnicodeDecodeError)
    return f"\0byte {error.object[error.start]:#x} ", error.end


codecs.register_error(_UNDECODABLE, _as_zero)


def suffix_of(path: Path) -> str:
    """The suffix that tells a file's format: in lower case, and without that of its compression."""
    return Path(_COMPRESSED.sub("", path.name.lower())).suffix


@dataclass
class DataFile:
    path: Path
    options: DataOptions
    _copy: IO[bytes] | None = None

    def format(self) -> str:
        """A value of `FORMATS`. Any other kind is refused: as text, a document would teach the model its markup."""
        start, suffix = self._start(), suffix_of(self.path)
        if self.options.data_format:
            return self.options.data_format
        if start.startswith(_PARQUET_MAGIC):
            return "parquet"
        for magic, (what, remedy) in _OTHER_MAGICS.items():
            if start.startswith(magic) and (magic[:2], suffix) != (b"PK", ".xlsx"):
                raise UsageError(f"{self.path} is {what}", remedy)
        if suffix not in FORMATS:
            convert = Phrase("convert it to {}; or, if it is one of those, say which with {data_format}", ACCEPTED)
            raise UsageError(f"{self.path}: cannot train on a {suffix} file", convert)
        return self._format_by_content(FORMATS[suffix]) if FORMATS[suffix] in ("text", "csv") else FORMATS[suffix]

    def chunks(self) -> Iterator[str]:
        """The text, without a byte-order mark, and with "\\n" for every line ending."""
        detected = json.detect_encoding(self._start())
        encoding = (self.options.encoding or detected) if detected == "utf-8" else detected
        for count, chunk in enumerate(self._decoded(encoding)):
            if "\0" in chunk:
                before, _, after = chunk.partition("\0")
                line = 1 + sum(each.count("\n") for each in islice(self._decoded(encoding), count)) + before.count("\n")
                if not after.startswith("byte 0x"):
                    raise InputError(line, "a zero byte, so this is not a text file", "save it as UTF-8 text")
                if encoding == self.options.encoding:
                    remedy = Phrase("name the right one with {encoding}")
                    raise InputError(line, f"the bytes are not valid {encoding}", remedy)
                remedy = Phrase("save the file as UTF-8 text, or name its encoding, as in {encoding:cp1252}")
                raise InputError(line, f"{after[:9]} is not valid {encoding.removesuffix('-sig').upper()}", remedy)
            yield chunk

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For formats that are read back and forth. A compressed file is unpacked into a temporary one."""
        start = self._start()
        with self._rereadable().open("rb") as raw, tempfile.TemporaryFile() as unpacked:
            file = raw if raw.read(len(start)) == start else unpacked
            if file is unpacked:
                with self._opened() as stream:
                    shutil.copyfileobj(stream, unpacked)
            file.seek(0)
            yield file

    def stamp(self) -> tuple[int, int] | None:
        """It changes when the file does."""
        with suppress(OSError):
            found = self._rereadable().stat()
            return found.st_size, found.st_mtime_ns
        return None

    def digest(self) -> str:
        with self._explained(), self._rereadable().open("rb") as raw:
            return hashlib.file_digest(raw, "sha256").hexdigest()

    def _format_by_content(self, by_name: str) -> str:
        """Some editors add ".txt" to any name, and spreadsheets save tables under it."""
        try:
            start = next(self.chunks(), "")
        except InputError as error:
            raise located(f"{self.path}, line {error.line}", error) from None
        if STARTS_AS_JSON.match(start):
            return "json"
        first, _, rest = start.lstrip("\n").partition("\n")
        header = tuple(_DELIMITER.split(first[:1000].strip('"')))
        second = rest.lstrip("\n").partition("\n")[0]
        has_columns = len(header) > 1 and (second.startswith('"') or _DELIMITER.search(second))
        is_prose = any(name.startswith(" ") for name in header)
        if is_prose or not (has_columns or self.options.text_field):
            return by_name
        try:
            layouts_of(header, self.options)
        except RecordError as error:
            return "csv" if isinstance(error, WrongKindError) else by_name
        return "csv"

    def _start(self) -> bytes:
        with self._opened() as stream:
            return stream.read(64)

    def _decoded(self, encoding: str) -> Iterator[str]:
        with self._opened() as stream, io.TextIOWrapper(stream, encoding, _UNDECODABLE) as text:
            yield from iter(lambda: text.read(_CHUNK_CHARACTERS), "")

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        from xopen import xopen

        # Opened by its descriptor, the file has no name, and its bytes alone tell how it is compressed.
        with (
            self._explained(),
            os.fdopen(os.open(self._rereadable(), os.O_RDONLY), "rb") as raw,
            xopen(raw, "rb", threads=0) as stream,
        ):
            yield stream

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, ImportError, MemoryError):
            raise
        except FileNotFoundError:
            raise UsageError(f"{self.path} does not exist", "check the path") from None
        except UnicodeError as error:
            raise UsageError(Phrase("{} is not in that {encoding} ({})", self.path, error), "name another") from None
        except Exception as error:  # the errors of four decompressors share no base class
            if cause := getattr(error, "strerror", None):
                raise UsageError(f"cannot read {self.path} ({cause})", "check the path and its permissions") from None
            cause = f"{self.path}: its compressed data is damaged or cut short ({error})"
            raise UsageError(cause, "fetch it again") from None

    def _rereadable(self) -> Path:
        """A pipe can be read only once, so it is copied to a temporary file."""
        if self._copy is None and not stat.S_ISREG(mode := self.path.stat().st_mode):
            if not stat.S_ISFIFO(mode):
                raise UsageError(f"{self.path} is a {'folder' if stat.S_ISDIR(mode) else 'device'}", "name a file")
            self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as this object)
            with self.path.open("rb") as pipe:
                shutil.copyfileobj(pipe, self._copy)
            self._copy.flush()
        return Path(self._copy.name) if self._copy else self.path
