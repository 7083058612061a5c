"""Which row of a table is its header, and what stands between its cells."""

import csv
import enum
import re
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from tinsmith.data.records.layouts import plain_name

SEARCHED_ROWS = 50
NO_DELIMITER = "\uffff"  # of a table with one column; it is no character
_DELIMITERS = ",\t;|"
_NAMED_DELIMITER = re.compile(r"sep=(.)\s*", re.IGNORECASE)  # Excel's way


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
    return best.line, delimiter or (best.delimiter if best.width > 1 else NO_DELIMITER)


def _candidate(lines: Sequence[str], known: Collection[str], delimiter: str) -> _Candidate:
    reader, rows, starts = csv.reader(lines, delimiter=delimiter), [], [0]
    for row in islice(reader, SEARCHED_ROWS):
        rows.append(row)
        starts.append(reader.line_num)
    rank, index = header_row(rows, known)
    return _Candidate(rank, starts[index], len(rows[index]) if rows else 0, delimiter, starts)


def header_row(rows: Sequence[Sequence[str]], known: Collection[str]) -> tuple[_Rank, int]:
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
