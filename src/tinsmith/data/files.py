"""One file of data: what kind it is, and its bytes."""

import codecs
import gzip
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from tinsmith.data.conversations import RecordError
from tinsmith.data.layouts import layouts_of
from tinsmith.data.library import InputError
from tinsmith.data.options import DataOptions
from tinsmith.data.scanning import STARTS_AS_JSON, Format, scan
from tinsmith.errors import UsageError

FORMATS = {
    **dict.fromkeys(("", ".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
ACCEPTED = "text (.txt, .md), JSON (.json, .jsonl), a table (.csv, .tsv) or Parquet, gzipped or not"
_CHUNK_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1\x15"
_OTHER_MAGICS = {
    b"PK\x03\x04": "a zip archive or an office document; unpack it, or export it as CSV or text",
    b"%PDF-": "a PDF; export it as text",
    b"{\\rtf": "rich text; save it as plain text (in TextEdit: Format, Make Plain Text)",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with: git lfs pull",
}
_DELIMITER = re.compile(r'"?[,;\t]"?')


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass
class DataFile:
    path: Path
    options: DataOptions
    _copy: IO[bytes] | None = None

    def format(self) -> str:
        """Any other kind is refused: as text, a spreadsheet would teach the model its markup."""
        with self.opened() as stream:
            start = stream.read(64)
        if self.options.data_format:
            return self.options.data_format
        if start.startswith(_PARQUET_MAGIC):
            return "parquet"
        for magic, what in _OTHER_MAGICS.items():
            if start.startswith(magic):
                raise UsageError(f"{self.path} is {what}")
        suffix = suffix_of(self.path)
        if suffix not in FORMATS:
            raise UsageError(
                f"{self.path}: cannot train on a {suffix} file. Convert it to {ACCEPTED}; or, if it is one of those, "
                "say which with --data-format"
            )
        return self._format_by_content(FORMATS[suffix]) if FORMATS[suffix] in ("text", "csv") else FORMATS[suffix]

    def _format_by_content(self, by_name: str) -> str:
        """Some editors add ".txt" to any name, and spreadsheets save tables under it."""
        start = next((piece for _, _, piece in scan(self.chunks(), Format.TEXT)), "")
        if STARTS_AS_JSON.match(start):
            return "json"
        first, _, rest = start.lstrip("\n").partition("\n")
        header = tuple(_DELIMITER.split(first[:1000].strip('"')))
        second = rest.lstrip("\n").partition("\n")[0]
        has_columns = len(header) > 1 and (second.startswith('"') or _DELIMITER.search(second))
        is_prose = any(name.startswith(" ") for name in header)
        if not is_prose and (has_columns or self.options.text_field):
            with suppress(RecordError):
                layouts_of(header, self.options)
                return "csv"
        return by_name

    def chunks(self) -> Iterator[bytes]:
        """Unzipped, and as UTF-8 if an encoding is named."""
        encoding = self.options.encoding
        with self.opened() as stream:
            chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
            yield from _transcoded(chunks, encoding) if encoding else chunks

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        try:
            with self._rereadable().open("rb") as stream:
                zipped = stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
                stream.seek(0)
                yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if zipped else stream
        except FileNotFoundError:
            raise UsageError(f"{self.path} does not exist; check the path") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(f"{self.path}: its gzip data is damaged or cut short ({error}); fetch it again") from None
        except OSError as error:
            cause = error.strerror or error
            raise UsageError(f"cannot read {self.path} ({cause}); check the path and its permissions") from None

    def _rereadable(self) -> Path:
        """A pipe can be read only once, so it is copied to a temporary file."""
        if self._copy is None and not stat.S_ISREG(mode := self.path.stat().st_mode):
            if not stat.S_ISFIFO(mode):
                raise UsageError(f"{self.path} is a {'folder' if stat.S_ISDIR(mode) else 'device'}; name a file")
            self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as this object)
            with self.path.open("rb") as pipe:
                shutil.copyfileobj(pipe, self._copy)
            self._copy.flush()
        return Path(self._copy.name) if self._copy else self.path


def _transcoded(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
            line += text.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, errors="replace").count("\n")
        raise InputError(line, f"the bytes are not valid {encoding}; name the right one with --encoding") from None
