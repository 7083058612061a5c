"""CSV and TSV, as the csv module reads them, held against the text of each row: it takes any quotes in silence."""

import csv
from collections.abc import Iterator
from itertools import chain

from tinsmith.data.files import DataFile
from tinsmith.data.headers import header_line
from tinsmith.data.json_files import Values
from tinsmith.data.json_values import Remark
from tinsmith.data.layouts import likely_names
from tinsmith.data.mistakes import MOST_RECORD_BYTES, InputError, RecordError, RecordTooLargeError, is_too_large
from tinsmith.data.tables import ABOVE_HEADER, Rows, table_records

_TOO_LARGE = "close the quote that it opens, or split it into several"
_LOST_SPACES = "passed over on # of the lines: spaces around a cell, which double quotes would keep"
_KEPT_QUOTES = 'kept the quotes around a cell in # of the rows, as those inside it are not written as ""'
_JOINED_ROWS = (
    "warning: in # of the rows, quotes join lines that look like rows of their own; if they are, put the cell in "
    'quotes and write its own as ""'
)


def csv_records(file: DataFile, remark: Remark) -> Values:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_RECORD_BYTES))
    known, lines = likely_names(file.options), _Lines(file.chunks())
    batches = lines.batches()
    first = next(batches, [])
    lines.start, delimiter = header_line(first, known, file.options.separator)
    for number, title in enumerate(first[: lines.start], 1):
        if title.strip(" \t,;\n"):
            remark(ABOVE_HEADER, number)
    rows = _rows(chain(first[lines.start :], chain.from_iterable(batches)), lines, delimiter, remark)
    return table_records(rows, known, delimiter, remark)


class _Lines:
    """Gives lines in batches, and holds those from the start of the row that is being read."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.held: list[str] = []
        self.dropped = 0  # the lines before those held
        self.start = 0  # the lines before the row
        self._chunks = chunks

    def batches(self) -> Iterator[list[str]]:
        rest, row_start, row_size = "", -1, 0
        for chunk in self._chunks:
            # Files joined with `cat` keep their marks.
            *whole, rest = (rest + chunk).replace("\n\ufeff", "\n").split("\n")
            if self.start != row_start:
                del self.held[: self.start - self.dropped]
                row_start = self.dropped = self.start
                row_size = sum(map(len, self.held))
            if row_size > MOST_RECORD_BYTES:
                raise RecordTooLargeError(self.start + 1, _TOO_LARGE)
            row_size += len(chunk)
            if whole:
                self.held += (batch := [line + "\n" for line in whole])
                yield batch
        if rest:
            self.held.append(rest + "\n")
            yield self.held[-1:]


def _rows(text: Iterator[str], lines: _Lines, delimiter: str, remark: Remark) -> Rows:
    reader, above = csv.reader(text, delimiter=delimiter, skipinitialspace=delimiter != " "), lines.start
    for cells in reader:
        line, end = lines.start + 1, above + reader.line_num
        typed = "".join(lines.held[lines.start - lines.dropped : end - lines.dropped])
        lines.start = end
        if len(typed) > MOST_RECORD_BYTES // 4 and is_too_large(typed):
            raise RecordTooLargeError(line, _TOO_LARGE)
        if '"' in typed or len(typed) != len(",".join(map(str.strip, cells))) + 1:
            try:
                _mend(cells, typed, delimiter, line, remark)
            except RecordError as error:
                yield line, error
                continue
        yield line, cells


def _mend(cells: list[str], typed: str, delimiter: str, line: int, remark: Remark) -> None:
    """A cell without quotes loses the spaces around it, and one that only begins with a quotation keeps its quotes."""
    at, loses_spaces, keeps_quotes = 0, False, False
    for place, cell in enumerate(cells):
        start = at
        while typed[at] == " " != delimiter:
            at += 1
        if typed[at] != '"':
            cells[place] = cell.rstrip(" ")
            loses_spaces |= bool(cell) and (at > start or cell[-1] == " ")
            at += len(cell) + 1
        elif typed.startswith(quoted := _quoted(cell), at):
            at += len(quoted) + 1
        elif typed.startswith(quoted := _quoted(bare := cell.rstrip(" ")), at):  # spaces follow the closing quote
            cells[place] = bare
            at += len(quoted) + len(cell) - len(bare) + 1
        elif typed[at:] == _quoted(cell)[:-1]:
            raise InputError(
                line, 'a cell opens with a quote that is never closed; close it, and write one inside as ""'
            )
        elif "\n" in cell or delimiter in cell:
            # Where the quote has taken in other rows, there is no telling how many records are lost.
            cause = 'the quoted cell that opens here goes on after its closing quote; write a quote inside as ""'
            raise InputError(line, f"{cause}, and close every cell") if "\n" in cell else RecordError(cause)
        else:
            cell = typed[at:-1].partition(delimiter)[0]
            cells[place] = cell.rstrip(" ")
            keeps_quotes |= cell.endswith('"')
            at += len(cell) + 1
    if loses_spaces:
        remark(_LOST_SPACES, line)
    if keeps_quotes:
        remark(_KEPT_QUOTES, line)
    if delimiter == "\t" and _may_be_several_rows(typed, len(cells)):
        remark(_JOINED_ROWS, line)


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _may_be_several_rows(typed: str, width: int) -> bool:
    """Many programs write TSV with no quoting at all. There, a cell that opens with a quote swallows later rows."""
    lines = typed.split("\n")[:-1]
    return len(lines) > 1 and all(line.count("\t") + 1 == width and not line.startswith("\t") for line in lines)
