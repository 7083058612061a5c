"""A file, a folder or a Hub data set, as one stream of records that can be read again and again."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinsmith.data import arrow
from tinsmith.data.conversations import RecordError
from tinsmith.data.files import ACCEPTED, FORMATS, DataFile, suffix_of
from tinsmith.data.folders import files_in
from tinsmith.data.json_files import Events, json_events
from tinsmith.data.layouts import likely_names
from tinsmith.data.library import InputError
from tinsmith.data.options import DataOptions, flag
from tinsmith.data.records import Passage, Record, choose_layout, fields_of, read_record
from tinsmith.data.scanning import Event, Format, scan
from tinsmith.data.survey import Survey
from tinsmith.data.tally import Origins, Place
from tinsmith.errors import UsageError
from tinsmith.integrations.messages import refuse_web_address

Entries = Iterator[tuple[Place, Record]]


class Source:
    """Holds no records: only where they are, and an account of them."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        self.path = path
        self.options = options
        self._hub_data: Any = None
        paths, self._folder_notes = files_in(path, options) if os.path.isdir(path) else ([path], [])  # noqa: PTH112
        # In a folder, the split has chosen the files.
        of_files = options if paths == [path] else replace(options, data_split=None)
        self._files = [DataFile(each, of_files) for each in paths]
        if arrow.names_hub_data(path):
            self._hub_data = arrow.open_hub_data(path.as_posix(), options)
        self._formats = [self._format_of(file) for file in self._files]
        units = ["row" if form in ("parquet", "hub") else "line" for form in self._formats]
        self.origins = Origins([str(each) for each in paths], units)
        self._check_options()
        self.survey = Survey()
        for _ in self._entries(self.survey):
            pass

    def entries(self) -> Entries:
        again = Survey()
        yield from self._entries(again)
        if again.digest != self.survey.digest:
            raise UsageError(f"{self.path} changed while it was read; let whatever writes it finish, and start again")

    def notes(self, *figures: str) -> list[str]:
        """For the user: what was found, and what was passed over."""
        files = [f"{len(self._files):,} files"] * (len(self._files) > 1)
        heading = f"{self.path}: {', '.join([*files, self.survey.contents(), *figures])}"
        return [heading, *self._folder_notes, *self.survey.notes(self.origins)]

    def _format_of(self, file: DataFile) -> str:
        try:
            return file.format() if self._hub_data is None else "hub"
        except InputError as error:
            raise UsageError(f"{file.path}, line {error.line}: {error}") from None

    def _check_options(self) -> None:
        """An option that would do nothing shows that the data is not what the user takes it for."""
        formats = set(self._formats)
        applies = {
            **dict.fromkeys(("text_field", "prompt_field", "messages_field"), formats != {"text"}),
            "delimiter": "csv" in formats,
            "data_subset": "hub" in formats,
            "data_split": bool(formats & {"hub", "json"}) or self._files[0].path != self.path,
        }
        for name, fits in applies.items():
            if getattr(self.options, name) and not fits:
                raise UsageError(
                    f"{flag(name)} does not apply to {self.path}, which is read as {' and '.join(sorted(formats))}; "
                    "leave it out, or name the right format with --data-format"
                )

    def _entries(self, survey: Survey) -> Entries:
        for index, form in enumerate(self._formats):
            is_empty = True
            try:
                for place, record in self._passages(index) if form == "text" else self._records(index, survey):
                    is_empty = False
                    survey.add(place, record)
                    yield place, record
            except InputError as error:
                raise UsageError(f"{self.origins.name((index, error.line))}: {error}{self._doubt(index)}") from None
            if is_empty and len(self._files) > 1:
                survey.skipped.add("found nothing to train on in # of the files", (index, 1))

    def _doubt(self, index: int) -> str:
        """For a file that only its first lines made a table or JSON."""
        is_named_as_text = FORMATS.get(suffix_of(self._files[index].path)) == "text" and not self.options.data_format
        is_guessed = is_named_as_text and self._formats[index] in ("csv", "json")
        return ". If the file is plain text, add --data-format text" if is_guessed else ""

    def _passages(self, index: int) -> Entries:
        chunks = self._files[index].chunks
        if any(not piece.isspace() for _, _, piece in scan(chunks(), Format.TEXT)):
            for count, (line, _, piece) in enumerate(scan(chunks(), Format.TEXT)):
                yield (index, line), Passage(piece, opens_file=count == 0)

    def _records(self, index: int, survey: Survey) -> Entries:
        for line, event, value in self._events(index):
            place = index, line
            if event in (Event.SKIPPED, Event.REMARK):
                survey.skipped.add(value if event == Event.REMARK else f"passed over on # of the lines: {value}", place)
                continue
            if event == Event.MEMBER:
                survey.add_unused([value])
                continue
            try:
                fields = fields_of(value)
                layout = choose_layout(fields, self.options)
                record = read_record(fields, layout, line)
            except RecordError as error:
                raise InputError(line, str(error)) from None
            if isinstance(record, str):
                survey.skipped.add(f"skipped # {record}", place)
            else:
                survey.add_layout(place, layout, fields)
                yield place, record

    def _events(self, index: int) -> Events:
        file, form = self._files[index], self._formats[index]
        if form == "json":
            return json_events(file)
        if form == "csv":
            return scan(file.chunks(), Format.TABLE, likely_names(self.options), self.options.separator)
        rows = arrow.hub_rows(self._hub_data) if form == "hub" else arrow.parquet_rows(file)
        return ((number, Event.RECORD, row) for number, row in rows)


def read_source(path: Path, options: DataOptions | None = None) -> Source:
    """Read all of the data once, so that any mistake in it is found before a model is loaded."""
    refuse_web_address(path.as_posix(), "the data")
    source = Source(path, options or DataOptions())
    if source.survey.counts:
        return source
    skipped = source.survey.skipped
    if not any(what.startswith("skipped") for what in skipped.counts):
        raise UsageError(f"{path} is empty, or has nothing but a header; --data takes {ACCEPTED}")
    remedy = 'Add messages with the role "assistant"' if "assistant" in str(skipped.counts) else "Fill that field"
    raise UsageError(f"{path}: nothing is left to train on: {', '.join(skipped.notes(source.origins))}. {remedy}")
