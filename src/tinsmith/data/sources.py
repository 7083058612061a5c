"""A file, a folder or a Hub data set, as one stream of records that can be read again and again."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinsmith.data.counts import Origins, Place
from tinsmith.data.errors import HasPicturesError, InputError, RecordError, WrongKindError, extended, located, show
from tinsmith.data.options import DataOptions
from tinsmith.data.pictures.album import Album
from tinsmith.data.readers import arrow
from tinsmith.data.readers.csv_files import csv_records
from tinsmith.data.readers.files import ACCEPTED, FORMATS, DataFile, Values, suffix_of
from tinsmith.data.readers.folders import files_in, left_out
from tinsmith.data.readers.json_files import json_records
from tinsmith.data.readers.tables import sheet_records
from tinsmith.data.records.layouts import Layout, layouts_of, plain_name
from tinsmith.data.records.parsing import NO_ANSWER, Fields, choose_layout, fields_of, read_record
from tinsmith.data.records.pictures import Pictured, picture_column
from tinsmith.data.records.preferences import TAKES_LABELS, may_judge, read_judged, unwrapped
from tinsmith.data.records.stats import SourceStats
from tinsmith.data.records.types import Conversation, Judged, Pair, Passage, Record
from tinsmith.data.tokens.pieces import in_pieces
from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import refuse_web_address

Entries = Iterator[tuple[Place, Record]]

_MOST_BAD_AT_START = 1000  # after so many bad records with no good one, the rest is not read


class Source:
    """Where the records are, and their `stats`. Making one reads them all once, and raises on whatever is wrong.

    `evaluation` is the source that is held out. The options are for the data to train on, and need not apply to it.
    `objective` says whether verdicts are read. Once they have been, "auto" gives way to the one that suits the records.
    """

    def __init__(
        self,
        path: Path,
        paths: list[Path],
        options: DataOptions,
        notes: list[str],
        objective: str,
        *,
        is_evaluation: bool = False,
        album: Album | None = None,
    ) -> None:
        self.album = album or Album()  # which its evaluation shares
        self.objective, self._choice = objective, list[str]()
        self.path, self.options, self._folder_notes = path, options, notes
        self.evaluation: Source | None = None
        self._is_folder = os.path.isdir(path)  # noqa: PTH112 (pathlib's raises on a long name)
        # In a folder, the split has chosen the files.
        of_files = replace(options, data_split=None) if self._is_folder else options
        self._files = [DataFile(each, of_files) for each in paths]
        self._hub_data: Any = arrow.open_hub_data(path.as_posix(), options) if arrow.names_hub_data(path) else None
        self._formats = [file.format() if self._hub_data is None else "hub" for file in self._files]
        self._stamps = [file.stamp() for file in self._files]
        units = ["line" if form in ("text", "json", "csv") else "row" for form in self._formats]
        self.origins = Origins([str(each) for each in paths], units)
        if not is_evaluation:
            self._check_options()
        self.stats = self._scan()
        if objective == "auto":
            self._choose_objective()
        if self.stats.judged and options.train_on == "all":
            raise UsageError(
                Phrase("{train_on:all} has no meaning for the preference data in {}", path), "leave it out"
            )

    @property
    def all_origins(self) -> Origins:
        """Its own files, and then its evaluation's."""
        own, others = self.origins, self.evaluation.origins if self.evaluation else Origins([], [])
        return Origins([*own.names, *others.names], [*own.units, *others.units])

    @property
    def pictures(self) -> list[str]:
        """The digests of its own and of its evaluation's, each once."""
        return list(dict.fromkeys(self.stats.pictures + (self.evaluation.pictures if self.evaluation else [])))

    def entries(self) -> Entries:
        """Reads the records again, each with its place."""
        for index, form in enumerate(self._formats):
            yield from self._passages(index) if form == "text" else self._records(index, SourceStats())
        self._check_unchanged()

    def digest(self) -> str:
        """A hash of the bytes and of how they are read, but not of the files' names."""
        contents = [file.digest() for file in self._files] if self._hub_data is None else self._hub_data._fingerprint
        self._check_unchanged()
        read = (contents, self._formats, self.options, *self.stats.pictures)
        return hashlib.sha256(repr(read).encode()).hexdigest()

    def notes(self, *figures: str) -> list[str]:
        """For the user: what was found, and what was passed over."""
        files = [f"{len(self._files):,} files"] * (len(self._files) > 1)
        heading = f"{self.path}: {', '.join([*files, self.stats.contents(), *figures])}"
        notes = [heading, *self._folder_notes, *self.stats.notes(self.origins), *self._choice]
        if self.evaluation:
            first, *rest = self.evaluation.notes()
            notes += [f"held out, from {first}", *(f"  {note}" for note in rest)]
        return notes

    def _choose_objective(self) -> None:
        stats = self.stats
        self.objective = "kto" if stats.good or stats.poor else "dpo" if stats.pairs else "sft"
        if not stats.judged:
            return
        if stats.characters or stats.judged < stats.records:  # so that those without a verdict are named
            self.stats = self._scan()
        what = "pairs of answers" if self.objective == "dpo" else "answers that are marked good or bad"
        self._choice = [f"the objective is {self.objective}, since the data has {what}"]

    def _check_options(self) -> None:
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
                read_as = " and ".join(sorted(formats))
                cause = Phrase("{} does not apply to {}, which is read as {}", Setting(name), self.path, read_as)
                raise UsageError(cause, Phrase("leave it out, or name the right format with {data_format}"))

    def _scan(self) -> SourceStats:
        stats = SourceStats()
        for index, form in enumerate(self._formats):
            before = stats.characters + stats.records
            if form == "text" and self._needs_verdicts:
                raise located(self.origins.names[index], self._lack_of_verdict())
            if form == "text":
                stats.characters += sum(map(len, self._chunks(index)))
            else:
                for _ in self._records(index, stats):
                    pass
            if stats.characters + stats.records == before and len(self._files) > 1:
                stats.noted["found nothing to train on in # of the files"].add((index, 1))
        has_good = bool(stats.characters or stats.records)
        if stats.bad.total and not (has_good and self.options.skip_bad_records):
            raise stats.bad.error(self.origins, has_good=has_good)
        if has_good:
            return stats
        omissions = ", ".join(stats.omissions(self.origins))
        if stats.skipped:
            remedy = 'add messages with the role "assistant"' if NO_ANSWER in stats.skipped else "fill that field"
            raise UsageError(f"{self.path}: nothing is left to train on: {omissions}", remedy)
        if omissions:
            raise UsageError(f"{self.path} has no records: {omissions}", "add some")
        raise UsageError(f"{self.path} is empty, or has nothing but a header", Phrase("{data} takes {}", ACCEPTED))

    @property
    def _needs_verdicts(self) -> bool:
        return self.objective != "auto" and self.objective in TAKES_LABELS

    def _lack_of_verdict(self) -> WrongKindError:
        needed = '"chosen" and "rejected"' + ', or a true or false "label"' * TAKES_LABELS[self.objective]
        cause = f"this is no preference data, and {self.objective} needs {needed} in every record"
        return WrongKindError(cause, Phrase("keep the two kinds apart; answers to imitate take {objective:sft}"))

    def _check_unchanged(self) -> None:
        if self._stamps != [file.stamp() for file in self._files]:
            remedy = "let whatever writes it finish, and start again"
            raise UsageError(f"{self.path} changed while it was read", remedy)

    def _with_format_hint(self, index: int, error: UsageError) -> UsageError:
        """A file that is named as text, and that only its first lines made a table or JSON, may be text after all."""
        is_named_as_text = FORMATS.get(suffix_of(self._files[index].path)) == "text" and not self.options.data_format
        is_guessed = is_named_as_text and self._formats[index] in ("csv", "json")
        return extended(error, Phrase(". If the file is plain text, add {data_format:text}")) if is_guessed else error

    def _chunks(self, index: int) -> Iterator[str]:
        """A text file's, or nothing if it is blank."""
        chunks = self._files[index].chunks
        try:
            if not all(map(str.isspace, chunks())):
                yield from chunks()
        except InputError as error:
            raise located(self.origins.name((index, error.line)), error) from None

    def _passages(self, index: int) -> Entries:
        line = 1
        for count, piece in enumerate(in_pieces(self._chunks(index))):
            yield (index, line), Passage(piece, opens_file=count == 0)
            line += piece.count("\n")

    def _records(self, index: int, stats: SourceStats) -> Entries:
        """This runs for every record, so whatever follows from the keys alone is done once for each run of them."""
        keys: tuple[str, ...] | None = None
        counted: Layout | None = None
        layouts: list[Layout] = []
        judges = is_settled = False

        def read(fields: Fields) -> tuple[Record | str, Layout]:
            nonlocal layouts, is_settled
            if judges and (judged := read_judged(fields, self.options, self.objective)):
                return judged
            if not layouts:
                layouts = self._plain_layouts(tuple(fields))
                is_settled = len(layouts) == 1 and layouts[0].is_plain
            layout = layouts[0] if is_settled else choose_layout(fields, layouts)
            return read_record(fields, layout), layout

        try:
            for line, value in self._values(index, stats):
                place = index, line
                try:
                    fields = value if type(value) is dict else fields_of(value)
                    if tuple(fields) != keys:
                        keys, counted, layouts = tuple(fields), None, []
                        judges = self.objective in TAKES_LABELS and may_judge(keys, self.options)
                        column = picture_column(keys, self.options)
                    try:
                        if column:
                            raise HasPicturesError
                        record, layout = read(fields)
                    except HasPicturesError:
                        pictured = Pictured(fields, column, self.options)
                        record, layout, fields = self._with_pictures(pictured, read, place, stats)
                except RecordError as error:
                    self._add_bad(index, error.line or line, error, stats)
                    continue
                if isinstance(record, str):
                    stats.skipped[record].add(place)
                    continue
                if layout is not counted:
                    counted, count = layout, stats.count_for(layout, unwrapped(fields) if judges else fields)
                count.add(place)
                if type(record) is Conversation:
                    stats.add_conversation(place, record)
                elif type(record) is Judged:
                    stats.add_judged(place, record)
                elif type(record) is Pair and not (record.prompt and fields[layout.prompts[0]]):
                    stats.noted[f"kept # whose {show(plain_name(layout.prompts[0]))} is empty"].add(place)
                yield place, record
        except InputError as error:
            where = Phrase("{}", self.origins.name((index, error.line)))
            if stats.bad.total == 1:  # which may be the cause of this one
                where = Phrase("{}\n{}", stats.bad.error(self.origins, has_good=False), where)
            raise located(where, self._with_format_hint(index, error)) from None

    def _with_pictures(
        self,
        pictured: Pictured,
        read: Callable[[Fields], tuple[Record | str, Layout]],
        place: Place,
        stats: SourceStats,
    ) -> tuple[Record | str, Layout, Fields]:
        """The record, its layout, and the fields that have not been read as pictures."""
        try:
            record, layout = read(pictured.fields)
        except HasPicturesError:
            raise RecordError("it has a picture where only text can stand", "move it to the user's turn") from None
        digests: list[str] = []

        def add(given: Any) -> str:
            digests.append(self.album.add(given, self._files[place[0]].path.parent, self.origins.name(place)))
            return digests[-1]

        record = record if isinstance(record, str) else pictured.filled(record, layout, add)
        stats.pictures += digests
        return record, layout, pictured.other_fields(layout)

    def _plain_layouts(self, keys: tuple[str, ...]) -> list[Layout]:
        layouts = layouts_of(keys, self.options)  # a record that is of no kind is only a bad one
        if self._needs_verdicts:
            raise self._lack_of_verdict()
        return layouts

    def _add_bad(self, index: int, line: int, error: RecordError, stats: SourceStats) -> None:
        if isinstance(error, WrongKindError):
            raise InputError(line, error.cause, error.remedy)
        stats.bad.add((index, line), self._with_format_hint(index, error))
        if stats.bad.total == _MOST_BAD_AT_START and not stats.records and not self.options.skip_bad_records:
            raise stats.bad.error(self.origins, has_good=False, is_all=False)

    def _values(self, index: int, stats: SourceStats) -> Values:
        file, form = self._files[index], self._formats[index]

        def add_note(sentence: str, line: int) -> None:
            stats.noted[sentence].add((index, line))

        if form == "json":
            return json_records(file, add_note, lambda name: stats.add_unused([name]))
        if form in ("csv", "xlsx"):
            return (csv_records if form == "csv" else sheet_records)(file, add_note)
        return arrow.hub_rows(self._hub_data) if form == "hub" else arrow.arrow_rows(file, form)


def read_source(
    path: Path,
    options: DataOptions | None = None,
    eval_data: Path | None = None,
    *,
    holds_out: bool = True,
    objective: str = "sft",
) -> Source:
    """Read all of the data once, so that any mistake in it is found before a model is loaded.

    If it `holds_out`, its evaluation is `eval_data`, or else a folder's files for validation.
    """
    options = options or DataOptions()
    paths, validation, notes = _files_of(path, options)
    if eval_data or not holds_out:
        notes += left_out(path, validation, "as a validation split")
    source = Source(path, paths, options, notes, objective)
    if eval_data:
        options = replace(options, data_split="validation" if arrow.names_hub_data(eval_data) else None)
        others, validation, notes = _files_of(eval_data, options)
        source.evaluation = Source(
            eval_data, validation or others, options, notes, source.objective, is_evaluation=True, album=source.album
        )
    elif validation and holds_out:
        named = validation[0] if len(validation) == 1 else path
        source.evaluation = Source(
            named, validation, options, [], source.objective, is_evaluation=True, album=source.album
        )
    return source


def _files_of(path: Path, options: DataOptions) -> tuple[list[Path], list[Path], list[str]]:
    refuse_web_address(path.as_posix(), "the data")
    return files_in(path, options) if os.path.isdir(path) else ([path], [], [])  # noqa: PTH112
