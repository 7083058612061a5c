"""A file, a folder or a Hub data set, as one stream of records that can be read again and again."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinsmith.data import arrow
from tinsmith.data.conversations import Conversation
from tinsmith.data.csv_files import csv_records
from tinsmith.data.files import ACCEPTED, FORMATS, DataFile, suffix_of
from tinsmith.data.folders import files_in
from tinsmith.data.json_files import Values, json_records
from tinsmith.data.layouts import Layout, layouts_of, plain_name
from tinsmith.data.mistakes import InputError, RecordError, WrongKindError, show
from tinsmith.data.options import DataOptions, flag
from tinsmith.data.pieces import in_pieces
from tinsmith.data.records import Pair, Passage, Record, choose_layout, fields_of, read_record
from tinsmith.data.spreadsheets import sheet_records
from tinsmith.data.survey import Survey
from tinsmith.data.tally import LISTED_PLACES, Origins, Place
from tinsmith.errors import UsageError
from tinsmith.messages import refuse_web_address

Entries = Iterator[tuple[Place, Record]]

_HOPELESS = 1000  # bad records with no good one before them


class Source:
    """Holds no records: only where they are, and an account of them. `evaluation` is the source that is held out."""

    def __init__(self, path: Path, paths: list[Path], options: DataOptions, notes: list[str]) -> None:
        self.path, self.options, self._folder_notes = path, options, notes
        self.evaluation: Source | None = None
        # In a folder, the split has chosen the files.
        self._is_folder = os.path.isdir(path)  # noqa: PTH112 (pathlib's raises on a long name)
        self._files = [
            DataFile(each, replace(options, data_split=None) if self._is_folder else options) for each in paths
        ]
        self._hub_data: Any = arrow.open_hub_data(path.as_posix(), options) if arrow.names_hub_data(path) else None
        self._formats = [self._format_of(file) for file in self._files]
        self._stamps = [file.stamp() for file in self._files]
        units = ["line" if form in ("text", "json", "csv") else "row" for form in self._formats]
        self.origins = Origins([str(each) for each in paths], units)
        self.survey = Survey()

    @property
    def all_origins(self) -> Origins:
        """Its own files, and then its evaluation's."""
        return self.origins.followed_by(self.evaluation.origins) if self.evaluation else self.origins

    def entries(self) -> Entries:
        for index, form in enumerate(self._formats):
            yield from self._passages(index) if form == "text" else self._records(index, Survey())
        self._check_unchanged()

    def digest(self) -> str:
        """Of the bytes and of how they are read, but not of the files' names."""
        contents = (
            self._hub_data._fingerprint if self._hub_data is not None else [file.digest() for file in self._files]
        )
        self._check_unchanged()
        return hashlib.sha256(repr((contents, self._formats, self.options)).encode()).hexdigest()

    def notes(self, *figures: str) -> list[str]:
        """For the user: what was found, and what was passed over."""
        files = [f"{len(self._files):,} files"] * (len(self._files) > 1)
        heading = f"{self.path}: {', '.join([*files, self.survey.contents(), *figures])}"
        notes = [heading, *self._folder_notes, *self.survey.notes(self.origins)]
        if self.evaluation:
            first, *rest = self.evaluation.notes()
            notes += [f"held out, from {first}", *(f"  {note}" for note in rest)]
        return notes

    def check_options(self) -> None:
        """An option that would do nothing shows that the data is not what the user takes it for."""
        formats = set(self._formats)
        applies = {
            **dict.fromkeys(("text_field", "prompt_field", "messages_field"), formats != {"text"}),
            "delimiter": "csv" in formats,
            "data_subset": "hub" in formats,
            "data_split": bool(formats & {"hub", "json", "xlsx"}) or self._is_folder,
        }
        for name, fits in applies.items():
            if getattr(self.options, name) and not fits:
                raise UsageError(
                    f"{flag(name)} does not apply to {self.path}, which is read as {' and '.join(sorted(formats))}; "
                    "leave it out, or name the right format with --data-format"
                )

    def read_through(self) -> "Source":
        """Fills the survey, and refuses whatever is wrong."""
        survey = self.survey
        for index, form in enumerate(self._formats):
            before = survey.characters + survey.records
            if form == "text":
                survey.characters += self._characters(index)
            else:
                for _ in self._records(index, survey):
                    pass
            if survey.characters + survey.records == before and len(self._files) > 1:
                survey.skipped.add("found nothing to train on in # of the files", (index, 1))
        has_good = bool(survey.characters or survey.records)
        if survey.bad.count and not (has_good and self.options.skip_bad_records):
            raise survey.bad.refusal(self.origins, has_good=has_good)
        if has_good:
            return self
        if not any(what.startswith("skipped") for what in survey.skipped.counts):
            raise UsageError(f"{self.path} is empty, or has nothing but a header; --data takes {ACCEPTED}")
        lacks_answers = "assistant" in str(survey.skipped.counts)
        remedy = 'Add messages with the role "assistant"' if lacks_answers else "Fill that field"
        notes = ", ".join(survey.skipped.notes(self.origins))
        raise UsageError(f"{self.path}: nothing is left to train on: {notes}. {remedy}")

    def _format_of(self, file: DataFile) -> str:
        try:
            return file.format() if self._hub_data is None else "hub"
        except InputError as error:
            raise UsageError(f"{file.path}, line {error.line}: {error}") from None

    def _check_unchanged(self) -> None:
        if self._stamps != [file.stamp() for file in self._files]:
            raise UsageError(f"{self.path} changed while it was read; let whatever writes it finish, and start again")

    def _doubt(self, index: int) -> str:
        """For a file that only its first lines made a table or JSON."""
        is_named_as_text = FORMATS.get(suffix_of(self._files[index].path)) == "text" and not self.options.data_format
        is_guessed = is_named_as_text and self._formats[index] in ("csv", "json")
        return ". If the file is plain text, add --data-format text" if is_guessed else ""

    def _refusal(self, index: int, error: InputError) -> UsageError:
        return UsageError(f"{self.origins.name((index, error.line))}: {error}{self._doubt(index)}")

    def _chunks(self, index: int) -> Iterator[str]:
        """Nothing of a file that is blank."""
        chunks = self._files[index].chunks
        try:
            if not all(map(str.isspace, chunks())):
                yield from chunks()
        except InputError as error:
            raise self._refusal(index, error) from None

    def _characters(self, index: int) -> int:
        return sum(map(len, self._chunks(index)))

    def _passages(self, index: int) -> Entries:
        line = 1
        for count, piece in enumerate(in_pieces(self._chunks(index))):
            yield (index, line), Passage(piece, opens_file=count == 0)
            line += piece.count("\n")

    def _records(self, index: int, survey: Survey) -> Entries:
        """This runs for every record, so whatever follows from the keys alone is done once for each run of them."""
        keys: tuple[str, ...] | None = None
        met: Layout | None = None
        counts = survey.layouts.counts
        try:
            for line, value in self._values(index, survey):
                place = index, line
                try:
                    fields = value if type(value) is dict else fields_of(value)
                    if tuple(fields) != keys:
                        layouts = layouts_of(tuple(fields), self.options)
                        keys, met, is_settled = tuple(fields), None, len(layouts) == 1 and layouts[0].is_plain
                    layout = layouts[0] if is_settled else choose_layout(fields, layouts)
                    record = read_record(fields, layout)
                except RecordError as error:
                    self._add_bad(place, error, survey)
                    continue
                if isinstance(record, str):
                    survey.skipped.add(f"skipped # {record}", place)
                    continue
                if layout is not met:
                    met, what = layout, survey.meet(layout, fields)
                if (count := counts.get(what, 0)) < LISTED_PLACES:
                    survey.layouts.add(what, place)
                else:
                    counts[what] = count + 1
                if type(record) is Conversation:
                    survey.add_conversation(place, record)
                elif type(record) is Pair and not (record.prompt and fields[layout.prompts[0]]):
                    survey.skipped.add(f"kept # whose {show(plain_name(layout.prompts[0]))} is empty", place)
                yield place, record
        except InputError as error:
            # What came before it may be its cause.
            earlier = f"{survey.bad.refusal(self.origins, has_good=False)}\n" if survey.bad.count == 1 else ""
            raise UsageError(earlier + str(self._refusal(index, error))) from None

    def _add_bad(self, place: Place, error: RecordError, survey: Survey) -> None:
        index, line = place[0], error.line or place[1]
        if isinstance(error, WrongKindError):
            raise InputError(line, str(error))
        survey.bad.add((index, line), RecordError(f"{error}{self._doubt(index)}"))
        if survey.bad.count == _HOPELESS and not survey.records and not self.options.skip_bad_records:
            raise survey.bad.refusal(self.origins, has_good=False, is_all=False)

    def _values(self, index: int, survey: Survey) -> Values:
        file, form = self._files[index], self._formats[index]

        def remark(what: str, line: int) -> None:
            survey.skipped.add(what, (index, line))

        if form == "json":
            return json_records(file, remark, lambda name: survey.add_unused([name]))
        if form in ("csv", "xlsx"):
            return (csv_records if form == "csv" else sheet_records)(file, remark)
        return arrow.hub_rows(self._hub_data) if form == "hub" else arrow.arrow_rows(file, form)


def read_source(
    path: Path, options: DataOptions | None = None, eval_data: Path | None = None, *, holds_out: bool = True
) -> Source:
    """Read all of the data once, so that any mistake in it is found before a model is loaded.

    If it `holds_out`, its evaluation is `eval_data`, or else a folder's files for validation.
    """
    options = options or DataOptions()
    paths, validation, notes = _files_of(path, options)
    source = Source(path, paths, options, notes)
    source.check_options()
    source.read_through()
    if validation and (eval_data or not holds_out):
        names = ", ".join(each.relative_to(path).as_posix() for each in validation[:5])
        notes.append(f"left out {len(validation):,} of the folder's files, as a validation split: {names}")
    if eval_data:
        options = replace(options, data_split="validation" if arrow.names_hub_data(eval_data) else None)
        others, validation, notes = _files_of(eval_data, options)
        source.evaluation = Source(eval_data, validation or others, options, notes).read_through()
    elif validation and holds_out:
        named = validation[0] if len(validation) == 1 else path
        source.evaluation = Source(named, validation, options, []).read_through()
    return source


def _files_of(path: Path, options: DataOptions) -> tuple[list[Path], list[Path], list[str]]:
    refuse_web_address(path.as_posix(), "the data")
    return files_in(path, options) if os.path.isdir(path) else ([path], [], [])  # noqa: PTH112
