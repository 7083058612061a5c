"""Settings as flat options, and those as TOML: the user's own file, and what a run saves to resume from."""

import difflib
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from tinsmith.data.options import DataOptions
from tinsmith.errors import Phrase, UsageError
from tinsmith.runs.settings import Settings

Options = dict[str, Any]

_DATA_OPTIONS = tuple(field.name for field in fields(DataOptions))
_LENGTHS = ("steps", "epochs")
REPEATED = ("sample_prompt", "template_option")  # their items may hold commas, so each takes a flag of its own
_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Path: "a path in quotes",
    tuple: "a list of names in quotes",
}


def _kind(hint: Any) -> type:
    first: type = get_args(hint)[0] if isinstance(hint, UnionType) else hint
    return get_origin(first) or first


KINDS = {
    name: _kind(hint)
    for name, hint in (get_type_hints(Settings) | get_type_hints(DataOptions)).items()
    if hint is not DataOptions
}


def as_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on a name such as "~draft.txt")


def as_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> Options:
    """The options above win, and a length in steps above replaces one in epochs below."""
    replaced = _LENGTHS if above.keys() & _LENGTHS else ()
    return {name: value for name, value in below.items() if name not in replaced} | dict(above)


def settings_of(options: Mapping[str, Any]) -> Settings:
    about_data = {name: value for name, value in options.items() if name in _DATA_OPTIONS}
    others = {name: value for name, value in options.items() if name not in _DATA_OPTIONS}
    return Settings(**others, data_options=DataOptions(**about_data))


def options_of(settings: Settings) -> Options:
    """Every option that has a value, as JSON and TOML hold it."""
    options = asdict(settings)
    options |= options.pop("data_options")
    plain: dict[type, type] = {Path: str, tuple: list}
    return {name: plain.get(KINDS[name], KINDS[name])(value) for name, value in options.items() if value is not None}


def to_toml(options: Mapping[str, Any]) -> str:
    # JSON's numbers, truth values, strings and lists are TOML's too, except that TOML wants DEL escaped.
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in options.items())
    return "".join(lines).replace("\x7f", "\\u007f")


def read_config(path: Path) -> Options:
    try:
        # The escapes stand for the bytes of a file name that is not UTF-8.
        table = tomllib.loads(path.read_text(encoding="utf-8-sig", errors="surrogateescape"))
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror})", Phrase("give {config} a TOML file")) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}", 'save it as UTF-8, in lines such as method = "lora"') from None
    return typed_options(table, path)


def typed_options(table: Mapping[str, Any], path: Path | str) -> Options:
    """Check what a file holds, and give each value the type of its option."""
    options: Options = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise UsageError(f"{path}: [{key}] is a section, and options stand in none", "remove that line")
        if name not in KINDS:
            close = difflib.get_close_matches(name.lower(), KINDS, n=1)
            remedy = f"did you mean {close[0]}?" if close else "the help of `tinsmith finetune` lists the options"
            raise UsageError(f"{path}: unknown key {key}", remedy)
        if name in options:
            raise UsageError(f"{path} sets {name} twice", "keep one")
        options[name] = _converted([value] if name in REPEATED and isinstance(value, str) else value, KINDS[name])
        if options[name] is None:
            raise UsageError(f"{path}: {key} must be {_KIND_NAMES[KINDS[name]]}, not {value!r}")
    return options


def _converted(value: object, kind: type) -> object:
    """None if the value is of another kind."""
    if isinstance(value, str) and value and kind in (Path, tuple):
        return as_path(value) if kind is Path else as_names(value)
    if isinstance(value, list) and kind is tuple and all(isinstance(each, str) for each in value):
        return tuple(value)
    if type(value) is int and kind is float:
        return float(str(value))  # infinite if it is too large, where float(value) would raise
    return value if type(value) is kind else None
