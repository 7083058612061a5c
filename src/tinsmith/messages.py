"""What Tinsmith tells the user on stderr, and wording that errors share."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from tinsmith.errors import Phrase, UsageError
from tinsmith.processes import launched

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_LISTED_NAMES = 3
# pathlib leaves one of an address's two slashes.
_ADDRESS = re.compile(r"https?:/", re.IGNORECASE)
_HUB_PAGE = re.compile(r"https?://?(?:www\.)?(?:huggingface|hf)\.co/(?:datasets/)?([\w.-]+/[\w.-]+)(?:/tree/main)?/?")


def note(text: str | Phrase) -> None:
    """Print a line on stderr, from the main process only."""
    # Ctrl-C also ends the `tee` that a run writes to, and the model must be saved all the same.
    with suppress(OSError):
        if launched().is_main:
            print(printable(text), file=sys.stderr, flush=True)


def printable(message: object) -> str:
    """Escape every character that a terminal would obey. The name of a file or of a field may hold any."""
    return str(message).translate(_CONTROLS)


def some_of(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:_LISTED_NAMES])


def first_line(error: Exception) -> str:
    """The Hub's client, and transformers over it, blame the connection for any failure; its answer lies beneath."""
    link: BaseException | None = error
    while link is not None:
        if type(link).__name__ == "LocalEntryNotFoundError" and isinstance(link.__cause__, Exception):
            return f"it is not in the cache, and asking the Hub failed ({first_line(link.__cause__)})"
        link = link.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def refuse_web_address(text: str, what: str) -> None:
    """`what` is the model or the data, for which a browser's address bar is easily pasted."""
    if _ADDRESS.match(text):
        page = _HUB_PAGE.fullmatch(text.partition("?")[0])
        remedy = f"give its name on the Hub, {page[1]}" if page else "download it first, and give its path"
        raise UsageError(f"{what} is given as a web address", remedy)
