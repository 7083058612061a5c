"""Excel's workbooks, whose cells are read as the text that they hold."""

import datetime
import zipfile
from itertools import chain, islice
from typing import Any

from tinsmith.data.counts import AddNote
from tinsmith.data.errors import show
from tinsmith.data.readers.files import DataFile, Values
from tinsmith.data.readers.headers import SEARCHED_ROWS, header_row
from tinsmith.data.readers.tables import ABOVE_HEADER, table_records
from tinsmith.data.records.layouts import likely_names, plain_name
from tinsmith.errors import Phrase, UsageError

_MOST_MIB = 256  # unpacked: unlike other files, a sheet is whole in memory


def sheet_records(file: DataFile, add_note: AddNote) -> Values:
    rows = ([_text(cell) for cell in row] for row in _sheet(file).iter_rows())
    known, top = likely_names(file.options), list(islice(rows, SEARCHED_ROWS))
    _, above = header_row(top, known)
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
