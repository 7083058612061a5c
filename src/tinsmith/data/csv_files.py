"""CSV and TSV, as the csv module reads them. It tells neither a row's line nor its quotes, so it gets whole rows."""

import csv
import re
from collections.abc import Iterator
from itertools import accumulate, chain, repeat
from typing import cast

from tinsmith.data.files import DataFile
from tinsmith.data.headers import header_line
from tinsmith.data.json_files import Values
from tinsmith.data.json_values import Remark
from tinsmith.data.layouts import likely_names
from tinsmith.data.mistakes import MOST_RECORD_BYTES, InputError, RecordError, RecordTooLargeError, is_too_large
from tinsmith.data.tables import ABOVE_HEADER, Rows, table_records

_QUOTED = r'"[^"]*+"(?>(?:"[^"]*+")*)(?!")'
_GOES_ON = (
    'the quoted cell that opens here goes on after its closing quote; write one inside as "", and close each cell'
)
_TOO_LARGE = "close the quote that it opens, or split it into several"
_LOST_SPACES = "passed over on # of the lines: spaces around a cell, which double quotes would keep"
_KEPT_QUOTES = 'kept the quotes around a cell in # of the rows, as those inside it are not written as ""'
_JOINED_ROWS = (
    "warning: in # of the rows, quotes join lines that look like rows of their own; if they are, put the cell in "
    'quotes and write its own as ""'
)


def csv_records(file: DataFile, remark: Remark) -> Values:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_RECORD_BYTES))
    known, chunks = likely_names(file.options), file.chunks()
    lines = re.findall(r".*\n|.+", next(chunks, ""))
    above, delimiter = header_line(lines, known, file.options.separator)
    for number, title in enumerate(lines[:above], 1):
        if title.strip(" \t,;\n"):
            remark(ABOVE_HEADER, number)
    batches = _batches(chain(["".join(lines[above:])], chunks), above + 1, delimiter, remark)
    return table_records(chain.from_iterable(batches), known, delimiter, remark)


def _batches(chunks: Iterator[str], line: int, delimiter: str, remark: Remark) -> Iterator[Rows]:
    """In batches."""
    between, spaces = re.escape(delimiter), "" if delimiter == " " else " *+"
    cell = rf'{spaces}(?:{_QUOTED}|(?!"))[^{between}\n]*+'
    usual = rf'(?:{_QUOTED}|[^ "\ufeff{between}\n][^{between}\n]*+(?<! ))?'
    # A row in which nothing is amiss, or any other, or else all that is left. Files joined with `cat` keep their marks.
    row = rf"({usual}(?>(?:{between}{usual})*)\n)|\ufeff?({cell}(?>(?:{between}{cell})*)\n)|((?s:.+))"
    rest, waiting = "", 0
    for chunk in chain(chunks, [""]):
        rest += chunk or "\n"
        if chunk and len(rest) < waiting:  # so that a long row is searched only a few times
            continue
        found = re.findall(row, rest)
        rest = found.pop()[2] if found and found[-1][2] else ""
        waiting = min(2 * len(rest), MOST_RECORD_BYTES + 1)
        texts = [clean or odd for clean, odd, _ in found]
        rows: list[list[str] | RecordError] = [*csv.reader(texts, delimiter=delimiter, skipinitialspace=bool(spaces))]
        *lines, line = accumulate(map(str.count, texts, repeat("\n")), initial=line)
        if is_too_large(longest := max(texts, key=len, default="")):
            raise RecordTooLargeError(lines[texts.index(longest)], _TOO_LARGE)
        for place in [place for place, each in enumerate(found) if each[1] or delimiter == "\t"]:
            typed, cells = texts[place], cast(list[str], rows[place])
            if delimiter == "\t" and _may_be_several_rows(typed, len(cells)):
                remark(_JOINED_ROWS, lines[place])
            if found[place][1]:
                own = re.findall(f"({cell})[{between}\\n]", typed)
                rows[place] = _mended(cells, own, delimiter, lines[place], remark)
        yield zip(lines, rows, strict=True)
        if len(rest) > MOST_RECORD_BYTES:
            raise RecordTooLargeError(line, _TOO_LARGE)
    if rest:
        raise InputError(line, 'a cell opens with a quote that is never closed; close it, and write one inside as ""')


def _mended(cells: list[str], typed: list[str], delimiter: str, line: int, remark: Remark) -> list[str] | RecordError:
    """A cell without quotes loses the spaces around it, and one that only begins with a quotation keeps its quotes."""
    remarks = []
    for place, (cell, own) in enumerate(zip(cells, typed, strict=False)):
        bare = own.strip(" ")
        if re.fullmatch(_QUOTED, bare):
            cells[place] = cell[: len(cell) - len(own) + len(own.rstrip(" "))]
            continue
        if "\n" in bare:  # the quote has taken in other rows, so there is no telling how many records are lost
            raise InputError(line, _GOES_ON)
        if delimiter in bare:
            return RecordError(_GOES_ON)
        cells[place] = bare
        remarks += [_LOST_SPACES] * ("" != bare != own) + [_KEPT_QUOTES] * (bare[:1] == bare[-1:] == '"')
    for what in dict.fromkeys(remarks):
        remark(what, line)
    return cells


def _may_be_several_rows(typed: str, width: int) -> bool:
    """Many programs write TSV with no quoting at all. There, a cell that opens with a quote swallows later rows."""
    lines = typed.split("\n")[:-1]
    return len(lines) > 1 and all(line.count("\t") + 1 == width and not line.startswith("\t") for line in lines)
