"""A table's rows as records, under the names in its header."""

from collections.abc import Collection, Iterator

from tinsmith.data.counts import AddNote
from tinsmith.data.errors import InputError, RecordError, show
from tinsmith.data.readers.files import Values
from tinsmith.data.records.layouts import plain_name

TableRows = Iterator[tuple[int, list[str] | RecordError]]  # each with its line

ABOVE_HEADER = "passed over on # of the lines: what stands above the header"
_MOST_CELLS = 16_384
_LONGEST_NAME = 200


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
