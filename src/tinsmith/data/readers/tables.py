"""A table's rows as records, under the names in its header: finding that header, and reading Excel's sheets."""

import csv
import datetime
import enum
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from tinsmith.data.counts import AddNote
from tinsmith.data.errors import InputError, RecordError, show
from tinsmith.data.readers.files import DataFile, Values
from tinsmith.data.records.layouts import likely_names, plain_name
from tinsmith.errors import Phrase, UsageError

TableRows = Iterator[tuple[int, list[str] | RecordError]]  # each with its line

ABOVE_HEADER = "passed over on # of the lines: what stands above the header"
_MOST_CELLS = 16_384
_LONGEST_NAME = 200
_MOST_MIB = 256  # unpacked: unlike other files, a sheet is whole in memory
_SEARCHED_ROWS = 50
_NO_DELIMITER = "\uffff"  # of a table with one column; it is no character
_DELIMITERS = ",\t;|"
_NAMED_DELIMITER = re.compile(r"sep=(.)\s*", re.IGNORECASE)  # Excel's way


def table_records(rows: TableRows, known: Collection[str], delimiter: str, add_note: AddNote) -> Values:
    """The first of `rows` is the header."""
    line, names = next(rows, (1, []))
    if isinstance(names, RecordError):
        raise InputError(line, names.cause, names.remedy)
    _check_limit(names, line)
    header = _Header(names, known, line, delimiter)
    keys, width, spellings = header.keys, len(header.keys) or -1, header.spellings
    for line, cells in rows:
        if type(cells) is not list:
            yield line, cells
            continue
        if len(cells) != width or (first := cells[0][:_LONGEST_NAME].strip(" \t:-").lower()) in spellings or not first:
            _check_limit(cells, line)
            if not _filled_width(cells):
                continue
            if what := header.non_record(cells, line):
                add_note(f"passed over on # of the lines: {what}", line)
                continue
            if error := header.width_error(cells):
                yield line, error
                continue
        yield line, dict(zip(keys, cells))  # noqa: B905 (empty cells may follow, and the keyword doubles the cost)


class _Header:
    def __init__(self, names: list[str], known: Collection[str], line: int, delimiter: str) -> None:
        self._delimiter = delimiter
        self._plain = [plain_name(name) for name in names]
        self.spellings = {"```", *self._plain, *(name.strip(" \t:-").lower() for name in names)}
        self.keys: list[str] = []
        seen = {""}
        # A delimiter at the end of the header opens no column: a cell there has slipped out of its own.
        for name, plain in zip(names[: _filled_width(names)], self._plain, strict=False):
            if plain in seen and plain in known:
                raise InputError(line, f"two columns are named {show(name)}", "rename one of them")
            self.keys.append(f"column {len(self.keys) + 1}" if plain in seen else name)
            seen.add(plain)

    def non_record(self, cells: list[str], line: int) -> str | None:
        """What a row is, if it is no record. Tables joined with `cat` keep their headers, which need not agree."""
        names = [plain_name(cell[:_LONGEST_NAME]) for cell in cells]
        if names == self._plain:
            return "a repeated header, in any letter case"
        if sorted(names) == sorted(self._plain):
            remedy = "put them in one order, or keep the tables as files of one folder"
            raise InputError(line, "the header is repeated with its columns in another order", remedy)
        if cells == ["```"]:
            return "a code fence"
        is_rule = self._delimiter == "|" and not "".join(cells).strip("-:")  # as Markdown has one
        return "a row of dashes" if is_rule else None

    def width_error(self, cells: list[str]) -> RecordError | None:
        too_many = _filled_width(cells) > len(self.keys)
        if not too_many and len(cells) >= len(self.keys):
            return None
        count, name = _filled_width(cells) if too_many else len(cells), show(self._delimiter).replace(r'"\t"', "a tab")
        if not self._delimiter:
            remedy = "name every column"
        elif too_many:
            remedy = f"put a cell that holds {name} in double quotes, and name every column"
        else:
            remedy = f"put {name} between cells, and a cell with a line break in double quotes"
        cause = f"the row has {count} cell{'s' * (count != 1)}, but the header names {len(self.keys)}"
        return RecordError(cause, remedy)


def _filled_width(cells: list[str]) -> int:
    """The cells up to the last that holds something."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip(" \t")), default=0)


def _check_limit(cells: list[str], line: int) -> None:
    if len(cells) > _MOST_CELLS:
        cause = f"the row has more than the limit of {_MOST_CELLS} cells"
        raise InputError(line, cause, "put each record on its own line")


def sheet_records(file: DataFile, add_note: AddNote) -> Values:
    """Cells are read as the text that they hold."""
    rows = ([_text(cell) for cell in row] for row in _sheet(file).iter_rows())
    known, top = likely_names(file.options), list(islice(rows, _SEARCHED_ROWS))
    _, above = _header_row(top, known)
    for number, title in enumerate(top[:above], 1):
        if any(title):
            add_note(ABOVE_HEADER, number)
    return table_records(enumerate(chain(top[above:], rows), above + 1), known, "", add_note)


def _sheet(file: DataFile) -> Any:
    from python_calamine import CalamineError, CalamineWorkbook

    with file.seekable() as stream:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(stream).infolist()) > _MOST_MIB << 20:
                raise UsageError(f"{file.path} unpacks to more than the limit of {_MOST_MIB} MiB", "export it as CSV")
            stream.seek(0)
            book = CalamineWorkbook.from_filelike(stream)
            sheets = {name: sheet for name in book.sheet_names if (sheet := book.get_sheet_by_name(name)).height}
        except (CalamineError, zipfile.BadZipFile) as error:
            cause = f"{file.path} is not a whole workbook ({error})"
            raise UsageError(cause, "save it again, with no password") from None
    if not sheets:
        raise UsageError(f"{file.path} is empty", "fill a sheet")
    split = file.options.data_split
    chosen = [sheet for name, sheet in sheets.items() if split is None or plain_name(name) == plain_name(split)]
    if len(chosen) != 1:
        cause = f"{file.path} has the sheets {show(list(sheets), 200)}"
        raise UsageError(cause, Phrase("choose one with {data_split}"))
    return chosen[0]


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # the digits that Excel shows
    return cell.isoformat(" ") if isinstance(cell, datetime.datetime) else str(cell).replace("\r\n", "\n")


class _Rank(enum.IntEnum):
    """How much a row looks like a header."""

    NONE = 0
    ONE_CELL = 1
    FULL_ROW = 2
    ONE_NAME = 3
    TWO_NAMES = 4


class _Candidate(NamedTuple):
    rank: _Rank
    line: int
    width: int
    delimiter: str
    starts: list[int]  # of the rows, when the table is read with this delimiter


def header_line(lines: Sequence[str], known: Collection[str], delimiter: str | None) -> tuple[int, str]:
    """The header's index among the lines, and the delimiter if none is given."""
    if lines and (named := _NAMED_DELIMITER.fullmatch(lines[0].replace('"', ""))):
        line, delimiter = header_line(lines[1:], known, delimiter or named[1])
        return line + 1, delimiter
    candidates = [_candidate(lines, known, each) for each in delimiter or _DELIMITERS]
    best, *others = sorted(candidates, key=lambda each: (each.line, -each.width))
    for other in others:
        # A cell may hold anything, even a table.
        is_under_title = other.rank == best.rank == _Rank.ONE_NAME and other.width > best.width == 1
        if (other.rank > best.rank or is_under_title) and (best.rank < _Rank.ONE_NAME or other.line in best.starts):
            best = other
    return best.line, delimiter or (best.delimiter if best.width > 1 else _NO_DELIMITER)


def _candidate(lines: Sequence[str], known: Collection[str], delimiter: str) -> _Candidate:
    reader, rows, starts = csv.reader(lines, delimiter=delimiter), [], [0]
    for row in islice(reader, _SEARCHED_ROWS):
        rows.append(row)
        starts.append(reader.line_num)
    rank, index = _header_row(rows, known)
    return _Candidate(rank, starts[index], len(rows[index]) if rows else 0, delimiter, starts)


def _header_row(rows: Sequence[Sequence[str]], known: Collection[str]) -> tuple[_Rank, int]:
    """Its rank and its index. `known` holds the plain names that could be read, which tell a header from a title."""
    best, index, width_above, may_be_title = _Rank.NONE, 0, 0, False
    for place, row in enumerate(rows):
        filled = sum(bool(cell.strip()) for cell in row)
        rank = _rank(row, filled, known)
        # In a row like a full one above it, and with no gap between, one likely name is more probably a cell of data.
        is_data = rank == _Rank.ONE_NAME and best == _Rank.FULL_ROW and len(row) == width_above
        is_prose = any(cell.startswith(" ") for cell in row)
        is_under_title = may_be_title and rank == _Rank.ONE_NAME and filled > 1 and not is_prose
        may_be_title, width_above = (False, width_above) if filled else (may_be_title, 0)
        if (rank > best or is_under_title) and not is_data:
            best, index, width_above = rank, place, len(row)
            may_be_title = rank == _Rank.ONE_NAME and filled == 1  # as "Messages" may be
    return best, index


def _rank(row: Sequence[str], filled: int, known: Collection[str]) -> _Rank:
    names = sum(plain_name(cell[:200].strip(' "')) in known for cell in row)
    if names > 1:
        return _Rank.TWO_NAMES
    if not filled or row[0].startswith(("# ", "```")):
        return _Rank.NONE
    return _Rank.ONE_NAME if names else _Rank.FULL_ROW if filled > 1 else _Rank.ONE_CELL
