"""Takes the user's paths and names out of what is to be shown in public."""

import contextlib
import os
import pwd
import re
import socket
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tinsmith

_PERSONAL = "\0"  # stands for a folder that is known to be the user's, wherever in a word it began
_START = rf"(?:{_PERSONAL}|(?:(?<![\w>/*)\]])~?|(?<=://))(?=/[^\s/*=]))"
# The name of a folder may hold spaces and apostrophes. A path's last part ends at a space, unless a quote closes it.
_FOLDERS = r"""(?:/(?:[^/\n":']|'(?=\w))*(?=/))*"""
_LAST = r"""(?:/([^/\n"':]*(?=["'])|[^\s/"':,;)]*))?"""
_PATH = re.compile(_START + _FOLDERS + _LAST)
_SYSTEM_PATH = re.compile(r"/(System/Library|usr/(lib|include|bin))(/\S*)?")
_COMPILED_SUFFIXES = (".h", ".cpp", ".mm", ".cu", ".metal", ".so", ".dylib")  # the names in a compiler's log
_LEAST_LETTERS = 2  # an initial tells nothing, and stands in every formula


class Scrubber:
    """Folders of code become labels such as <site>, any other path <path>, and names <user> and <host>."""

    def __init__(self, scratch: Path, *personal: Path) -> None:
        given = (part for value in os.environ.values() for part in value.split(os.pathsep))
        others = [*map(str, personal), *given, *sys.path, sys.prefix]
        with contextlib.suppress(OSError):  # the working folder has been deleted
            others.append(str(Path.cwd()))
        labels = {each: _PERSONAL for each in others if each.count("/") > 1 and not _SYSTEM_PATH.fullmatch(each)}
        labels[sysconfig.get_path("stdlib")] = "<python>"
        labels |= {each: "<site>" for each in sys.path if each.endswith(("site-packages", "dist-packages"))}
        labels |= dict.fromkeys(tinsmith.__path__, "<tinsmith>") | {str(scratch): "<scratch>"}
        # On macOS, /tmp and /var are links into /private.
        self._labels = {
            form: label
            for folder, label in labels.items()
            if folder.startswith("/") and folder.strip("/")
            for form in (folder.rstrip("/"), os.path.realpath(folder))
        }
        self._folders = re.compile(rf"(?:{_any_of(self._labels)})(?![\w-])")
        self._names = {label: _whole_words(names) for label, names in (("<host>", _hosts()), ("<user>", _users()))}

    def text(self, text: str) -> str:
        text = _PATH.sub(_without_folders, self._folders.sub(lambda found: self._labels[found[0]], text))
        for label, pattern in self._names.items():
            text = pattern.sub(label, text)
        return text

    def values(self, value: Any) -> Any:
        """Of what JSON can hold."""
        if isinstance(value, dict):
            return {key: self.values(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.values(each) for each in value]
        return self.text(value) if isinstance(value, str) else value


def _without_folders(found: re.Match[str]) -> str:
    if _SYSTEM_PATH.fullmatch(found[0]):
        return found[0]
    return f"<path>/{found[1]}" if (found[1] or "").endswith(_COMPILED_SUFFIXES) else "<path>"


def _users() -> list[str]:
    names = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")]
    names.append(Path(os.environ.get("HOME", "")).name)
    with contextlib.suppress(KeyError):  # a container may run as a number without an entry
        entry = pwd.getpwuid(os.getuid())
        names += [entry.pw_name, Path(entry.pw_dir).name, *entry.pw_gecos.partition(",")[0].split()]
    return names


def _hosts() -> list[str]:
    names = (socket.gethostname(), os.environ.get("HOSTNAME", ""))
    return [*names, *(name.partition(".")[0] for name in names)]


def _whole_words(names: list[str]) -> re.Pattern[str]:
    """An underscore parts words. The labels themselves are left alone."""
    words = _any_of(name for name in names if len(name) >= _LEAST_LETTERS)
    return re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])(?!(?<=<user)>|(?<=<host)>)", re.IGNORECASE)


def _any_of(texts: Iterable[str]) -> str:
    """The longest that matches. With none, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
