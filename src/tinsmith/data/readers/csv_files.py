"""CSV and TSV, as the csv module reads them. It tells neither a row's line nor its quotes, so it gets whole rows."""

import csv
import re
from collections.abc import Iterator
from itertools import accumulate, chain, repeat
from typing import cast

from tinsmith.data.counts import AddNote
from tinsmith.data.errors import MOST_RECORD_BYTES, InputError, RecordError, RecordTooLargeError, is_too_large
from tinsmith.data.readers.files import DataFile, Values
from tinsmith.data.readers.tables import ABOVE_HEADER, TableRows, header_line, table_records
from tinsmith.data.records.layouts import likely_names

_QUOTED = r'"[^"]*+"(?>(?:"[^"]*+")*)(?!")'
_CLOSE_QUOTES = 'write one inside as "", and close each cell'
_GOES_ON = "the quoted cell that opens here goes on after its closing quote", _CLOSE_QUOTES
_TOO_LARGE = "close the quote that it opens, or split it into several"
_LOST_SPACES = "passed over on # of the lines: spaces around a cell, which double quotes would keep"
_KEPT_QUOTES = 'kept the quotes around a cell in # of the rows, as those inside it are not written as ""'
_JOINED_ROWS = (
    "warning: in # of the rows, quotes join lines that look like rows of their own; if they are, put the cell in "
    'quotes and write its own as ""'
)


def csv_records(file: DataFile, add_note: AddNote) -> Values:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_RECORD_BYTES))
    known, chunks = likely_names(file.options), file.chunks()
    lines = re.findall(r".*\n|.+", next(chunks, ""))
    above, delimiter = header_line(lines, known, file.options.separator)
    for number, title in enumerate(lines[:above], 1):
        if title.strip(" \t,;\n"):
            add_note(ABOVE_HEADER, number)
    batches = _batches(chain(["".join(lines[above:])], chunks), above + 1, delimiter, add_note)
    return table_records(chain.from_iterable(batches), known, delimiter, add_note)


def _batches(chunks: Iterator[str], line: int, delimiter: str, add_note: AddNote) -> Iterator[TableRows]:
    """The rows of each chunk. `line` is that of the first."""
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
        ended = rest.rfind("\n") + 1  # searching an unfinished line would take memory for each of its cells
        found = re.findall(row, rest[:ended])
        rest = (found.pop()[2] if found and found[-1][2] else "") + rest[ended:]
        waiting = min(2 * len(rest), MOST_RECORD_BYTES + 1)
        texts = [clean or odd for clean, odd, _ in found]
        rows: list[list[str] | RecordError] = [*csv.reader(texts, delimiter=delimiter, skipinitialspace=bool(spaces))]
        *lines, line = accumulate(map(str.count, texts, repeat("\n")), initial=line)
        if is_too_large(longest := max(texts, key=len, default="")):
            raise RecordTooLargeError(lines[texts.index(longest)], _TOO_LARGE)
        for place in [place for place, each in enumerate(found) if each[1] or delimiter == "\t"]:
            typed, cells = texts[place], cast(list[str], rows[place])
            if delimiter == "\t" and _may_be_several_rows(typed, len(cells)):
                add_note(_JOINED_ROWS, lines[place])
            if found[place][1]:
                own = re.findall(f"({cell})[{between}\\n]", typed)
                rows[place] = _fixed(cells, own, delimiter, lines[place], add_note)
        yield zip(lines, rows, strict=True)
        if len(rest) > MOST_RECORD_BYTES:
            raise RecordTooLargeError(line, _TOO_LARGE)
    if rest:
        raise InputError(line, "a cell opens with a quote that is never closed", _CLOSE_QUOTES)


def _fixed(cells: list[str], typed: list[str], delimiter: str, line: int, add_note: AddNote) -> list[str] | RecordError:
    """A cell without quotes loses the spaces around it, and one that only begins with a quotation keeps its quotes."""
    notes = []
    for place, (cell, own) in enumerate(zip(cells, typed, strict=False)):
        bare = own.strip(" ")
        if re.fullmatch(_QUOTED, bare):
            cells[place] = cell[: len(cell) - len(own) + len(own.rstrip(" "))]
            continue
        if "\n" in bare:  # the quote has taken in other rows, so there is no telling how many records are lost
            raise InputError(line, *_GOES_ON)
        if delimiter in bare:
            return RecordError(*_GOES_ON)
        cells[place] = bare
        notes += [_LOST_SPACES] * ("" != bare != own) + [_KEPT_QUOTES] * (bare[:1] == bare[-1:] == '"')
    for what in dict.fromkeys(notes):
        add_note(what, line)
    return cells


def _may_be_several_rows(typed: str, width: int) -> bool:
    """Many programs write TSV with no quoting at all. There, a cell that opens with a quote swallows later rows."""
    lines = typed.split("\n")[:-1]
    return len(lines) > 1 and all(line.count("\t") + 1 == width and not line.startswith("\t") for line in lines)
