"""The pictures that some data names. Each is checked once, and known by the digest of its bytes."""

import base64
import hashlib
import os
import re
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from tinsmith.data.errors import RecordError, show
from tinsmith.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

_ADDRESS = re.compile(r"(?i)[a-z][a-z0-9+.-]+://")
_DATA_URL = re.compile(r"(?is)data:([^,]*),(.*)")
# How PNG, JPEG, GIF and WebP begin in base64.
_BARE_BASE64 = re.compile(r"(iVBORw0K|/9j/|R0lGOD|UklGR)[\w+/\s-]{20,}=*\s*")
# Where the dialects keep a picture within an object. Bytes come first, since `datasets` has a mere name beside them.
_HOLDERS = ("bytes", "data", "base64", "source", "image", "image_url", "url", "path", "src")


@dataclass(frozen=True)
class Picture:
    digest: str
    size: tuple[int, int]  # upright
    stored: Path | slice  # its own file, or its place in the album's
    origin: str  # where it is first named


class Album:
    """Pictures that stand in the data itself wait in a temporary file, since together they may exceed the memory."""

    def __init__(self) -> None:
        self.pictures: dict[str, Picture] = {}
        self._digests: dict[Path, str] = {}
        self._spool: IO[bytes] | None = None

    def add(self, given: Any, folder: Path, origin: str) -> str:
        """Returns its digest. A path starts from `folder`, or else from the working directory."""
        found = _located(given, folder)
        digest = self._digests.get(found) if isinstance(found, Path) else hashlib.sha256(found).hexdigest()
        if digest in self.pictures:
            return digest

        from tinsmith.data.pictures.files import inspect_image  # text needs neither Pillow nor numpy

        try:
            digest, size, _ = inspect_image(found, decodes=True, whole=True)
        except UsageError as error:
            raise RecordError(error.cause, error.remedy) from None
        if isinstance(found, Path):
            self._digests[found] = digest
        stored = found if isinstance(found, Path) else self._spooled(found)
        self.pictures.setdefault(digest, Picture(digest, size, stored, origin))
        return digest

    def image(self, digest: str) -> "Image":
        from tinsmith.data.pictures.files import read_image

        return read_image(self._file(digest), digest)

    def part(self, digest: str) -> dict[str, str]:
        """As the part of a message, which reads back as the same picture."""
        from tinsmith.data.pictures.files import media_type

        if isinstance(file := self._file(digest), Path):
            return {"type": "image", "path": str(file.absolute())}
        return {
            "type": "image",
            "url": f"data:{media_type(file)};base64,{base64.b64encode(file).decode()}",
        }

    def _file(self, digest: str) -> Path | bytes:
        if isinstance(stored := self.pictures[digest].stored, Path):
            return stored
        assert self._spool is not None
        return os.pread(self._spool.fileno(), stored.stop - stored.start, stored.start)

    def _spooled(self, content: bytes) -> slice:
        try:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the album)
                weakref.finalize(self, self._spool.close)
            start = self._spool.tell()
            self._spool.write(content)
            self._spool.flush()
        except OSError as error:
            cause = f"cannot hold the data's pictures in the temporary folder ({error.strerror or error})"
            raise UsageError(cause, "make room, or set TMPDIR to another folder") from None
        return slice(start, start + len(content))


def held_by(part: dict[str, Any]) -> Any:
    """The picture in an object, or what stands for it. None if it is only a placeholder."""
    return next((part[key] for key in (*_HOLDERS, "file_id") if part.get(key)), None)


def _located(given: Any, folder: Path) -> Path | bytes:
    if isinstance(given, dict) and (held := held_by(given)):
        if held is given.get("file_id"):
            raise RecordError(
                f"the picture is {show(held)}, a file that a service keeps", "download it, and give its path"
            )
        is_encoded = isinstance(held, str) and held in (given.get(key) for key in _HOLDERS[:3]) and ":" not in held[:5]
        return _decoded(held) if is_encoded else _located(held, folder)
    if isinstance(given, bytes):
        return given
    if not isinstance(given, str | Path):
        raise RecordError(f"{show(given)} is no picture", "give its path, a data URL or its bytes")
    text = str(given).strip()
    if found := _DATA_URL.fullmatch(text):
        return _decoded(unquote(found[2])) if found[1].lower().endswith(";base64") else unquote_to_bytes(found[2])
    if text.lower().startswith(("file:///", "file://localhost/")):
        text = unquote(urlsplit(text).path)
    elif _ADDRESS.match(text):
        cause = f"the picture {show(text)} is a web address, and Tinsmith never fetches one"
        raise RecordError(cause, "download it, and give its path")
    names = dict.fromkeys(os.path.expanduser(each) for each in (text, text.replace("\\", "/")))  # noqa: PTH111
    # Unlike pathlib's, this check does not raise on a name that is too long.
    if path := next(filter(os.path.isfile, (start / name for start in (folder, Path()) for name in names)), None):
        return path
    if _BARE_BASE64.fullmatch(text):
        return _decoded(text)
    where = "" if os.path.isabs(text) or folder == Path() else f" in {folder}, nor in the working directory"  # noqa: PTH117
    raise RecordError(f"there is no picture {show(text, 200)}{where}", "correct its path")


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(
            "".join(text.split()).rstrip("=") + "==", altchars="-_" if {"-", "_"} & {*text} else None
        )
    except ValueError:
        raise RecordError("the embedded picture is not whole base64", "encode it again") from None
