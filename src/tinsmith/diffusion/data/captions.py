"""The captions that a folder holds for its images, and the trigger word in them."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import chain, product
from pathlib import Path
from typing import Any

from tinsmith.data.errors import InputError, RecordError, located
from tinsmith.data.options import DataOptions
from tinsmith.data.readers.csv_files import csv_records
from tinsmith.data.readers.files import DataFile
from tinsmith.data.readers.small_files import read_text, read_values
from tinsmith.data.records.layouts import plain_name
from tinsmith.errors import Phrase, Setting, UsageError

TABLE = "metadata.csv"
PLACEHOLDER = "[trigger]"
_METADATA = ("metadata.jsonl", TABLE)
_SUFFIXES = (".txt", ".caption")
_NAME_FIELD = "file_name"
_FIELDS = ("text", "caption", "prompt")


def plain_path(path: Path) -> str:
    """macOS may store an accent as a character of its own."""
    return unicodedata.normalize("NFC", os.path.normpath(path))


def could_be_caption(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def describing(files: list[Path], images: list[Path]) -> set[Path]:
    """Those of the files that hold the images' captions."""
    return {*chain(*_caption_files(files, images).values()), *_metadata_files(files)}


def read_captions(
    files: list[Path], images: list[Path], field: str | None, add_note: Callable[[str], None]
) -> dict[Path, str]:
    """A blank caption counts as none. `field` is the metadata's, if the user named it."""
    captions = {
        image: next(filter(None, (read_text(file).strip() for file in own)), "")
        for image, own in _caption_files(files, images).items()
    }
    by_name, listed, fields = {plain_path(each): each for each in images}, set[Path](), (field,) if field else _FIELDS
    for metadata in _metadata_files(files):
        is_table = metadata.name.lower() == TABLE
        records = _table(metadata, fields, add_note) if is_table else list(read_values(metadata))
        if not records:
            add_note(f"warning: {metadata} lists no image")
        for line, record in records:
            try:
                image, text = _entry(record, metadata.parent, by_name, fields)
                if image in listed:
                    raise UsageError(f"{image.name} is listed again", "keep one of its lines")
            except UsageError as error:
                raise located(f"{metadata}, line {line}", error) from None
            listed.add(image)
            captions[image] = text or captions[image]
    return {image: text for image, text in captions.items() if text}


def with_trigger(caption: str, trigger: str) -> str:
    """In place of the placeholder, or else in front unless the caption has it as a word."""
    caption = caption.replace(PLACEHOLDER, trigger)
    return caption if re.search(_as_word(trigger), caption) else f"{trigger} {caption}".rstrip()


def without_trigger(caption: str, trigger: str) -> str:
    return re.sub(rf"({re.escape(PLACEHOLDER)}|{_as_word(trigger)}),? *", "", caption).strip(", ")


def describe_lost_trigger(captions: Iterable[str], trigger: str | None) -> list[str]:
    """A warning, if the word that an adapter was taught with is in none of the captions."""
    if not (word := (trigger or "").strip()) or any(re.search(_as_word(word), each) for each in captions):
        return []
    cause = f"the adapter was trained with the trigger {word}, which no caption has"
    return [str(Phrase("warning: {}; {} adds it", cause, Setting("trigger", word)))]


def _as_word(text: str) -> str:
    return rf"(?<!\w){re.escape(text)}(?!\w)"


def _caption_files(files: list[Path], images: list[Path]) -> dict[Path, list[Path]]:
    """Of dog.jpg they are dog.jpg.txt and then dog.txt."""
    texts = {(plain_path(each.with_suffix("")), each.suffix.lower()): each for each in filter(could_be_caption, files)}
    keys = {image: product((plain_path(image), plain_path(image.with_suffix(""))), _SUFFIXES) for image in images}
    return {image: [texts[key] for key in own if key in texts] for image, own in keys.items()}


def _metadata_files(files: list[Path]) -> list[Path]:
    return [each for each in files if each.name.lower() in _METADATA]


def _table(path: Path, fields: tuple[str, ...], add_note: Callable[[str], None]) -> list[tuple[int, Any]]:
    # The reader finds the header by the names of these fields.
    file = DataFile(path, DataOptions(prompt_field=_NAME_FIELD, completion_field=",".join(fields)))
    lines: dict[str, list[int]] = {}
    try:
        records = list(csv_records(file, lambda sentence, line: lines.setdefault(sentence, []).append(line)))
    except InputError as error:
        remedy = "save the file as UTF-8 text" if error.setting == "encoding" else error.remedy  # no option names it
        raise located(f"{path}, line {error.line}", UsageError(error.cause, remedy)) from None
    for sentence, own in lines.items():
        add_note(f"{sentence.replace('#', f'{len(own):,}', 1)} ({path}, from line {own[0]})")
    return records


def _entry(record: object, folder: Path, images: dict[str, Path], fields: tuple[str, ...]) -> tuple[Path, str]:
    if isinstance(record, RecordError):
        raise UsageError(record.cause, record.remedy)
    values = {plain_name(name): value for name, value in record.items()} if isinstance(record, dict) else {}
    name = values.get(plain_name(_NAME_FIELD))
    field = next((each for each in fields if plain_name(each) in values), None)
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f'there is no "{_NAME_FIELD}"', f'give each image a "{_NAME_FIELD}" and a "{fields[0]}"')
    spellings = (plain_path(folder / each.replace("\\", "/")) for each in (name, name.strip()))
    if (image := next(filter(None, map(images.get, spellings)), None)) is None:
        raise UsageError(f"the folder has no image {name}", "correct the name, or remove the line")
    if field is None:
        raise UsageError(f"there is no {' or '.join(fields)}", Phrase("name the caption's field with {text_field}"))
    if not isinstance(text := values[plain_name(field)], str | None):
        raise UsageError(f"its {field} is not text", "give each image one caption, in quotes")
    return image, (text or "").strip()
