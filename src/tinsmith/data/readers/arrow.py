"""Parquet files, the files that `datasets` saves, and Hub data sets, whose rows all come as Arrow batches."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tinsmith.data.errors import MOST_RECORD_BYTES, RecordTooLargeError
from tinsmith.data.options import DataOptions
from tinsmith.data.readers.files import FORMATS, DataFile, Values, suffix_of
from tinsmith.errors import Phrase, UsageError, missing_extra
from tinsmith.messages import first_line

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def names_hub_data(path: Path) -> bool:
    """Like OWNER/NAME, and not like a mistyped path."""
    looks_like_a_file = path.suffix and suffix_of(path) in FORMATS
    return bool(_HUB_NAME.fullmatch(path.as_posix())) and not looks_like_a_file and not os.path.lexists(path.parent)


def arrow_rows(file: DataFile, form: str) -> Values:
    """`form` is "parquet" or "arrow"."""
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise missing_extra(f"reading {form.title()}", "pyarrow", "data") from None
    with file.seekable() as stream:
        try:
            if form == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                yield from _rows(table.iter_batches(_BATCH_ROWS, use_threads=False), table.schema_arrow)
            else:
                batches = pyarrow.ipc.open_stream(stream)
                yield from _rows(batches, batches.schema)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = f"{file.path} is not a whole {form.title()} file ({first_line(error)})"
            raise UsageError(cause, "fetch it again") from None


def open_hub_data(name: str, options: DataOptions) -> Any:
    """`datasets` keeps what it downloads, and maps it into memory."""
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"{name} does not exist here, and reading it from the Hub", "datasets", "data") from None
    try:
        return datasets.load_dataset(name, options.data_subset, split=options.data_split or "train")
    except Exception as error:  # those of datasets, the Hub's client and an HTTP library, which share no base class
        cause = f"{name} does not exist here, and cannot be loaded from the Hub: {' '.join(str(error).split())[:400]}"
        remedy = Phrase("check the path, or the name, {data_subset}, {data_split} and the network")
        raise UsageError(cause, remedy) from error


def hub_rows(dataset: Any) -> Values:
    return _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.features.arrow_schema)


def _rows(batches: Iterable[Any], schema: Any) -> Values:
    import pyarrow

    converters = {field.name: convert for field in schema if (convert := _converter_for(field.type, pyarrow))}
    # A label outside the list, as -1 is, means that the row has none.
    converters |= {key: names.get for key, names in _label_names(schema).items() if key in schema.names}
    number = 0
    for batch in batches:
        if batch.nbytes > MOST_RECORD_BYTES:
            for index in range(batch.num_rows):
                if batch.slice(index, 1).nbytes > MOST_RECORD_BYTES:
                    raise RecordTooLargeError(number + index + 1)
        for row in batch.to_pylist():
            number += 1
            for key, convert in converters.items():
                if row[key] is not None:
                    row[key] = convert(row[key])
            yield number, row


def _converter_for(kind: Any, pyarrow: Any) -> Callable[[Any], Any] | None:
    """A function that restores the value that was saved, or None if values of this type need none.

    A struct has the keys of every row's, with nulls for those that its own lacks. A narrow float gains digits.
    """
    if pyarrow.types.is_float32(kind) or pyarrow.types.is_float16(kind):
        narrow = kind.to_pandas_dtype()
        return lambda number: float(str(narrow(number)))
    if isinstance(kind, pyarrow.JsonType):
        return json.loads
    if pyarrow.types.is_struct(kind):
        converters = {field.name: _converter_for(field.type, pyarrow) or (lambda value: value) for field in kind}
        return lambda fields: {key: converters[key](value) for key, value in fields.items() if value is not None}
    if pyarrow.types.is_map(kind):
        return dict
    if pyarrow.types.is_nested(kind) and (convert := _converter_for(kind.field(0).type, pyarrow)):
        return lambda items: [item if item is None else convert(item) for item in items]
    return None


def _label_names(schema: Any) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as its number, and the names with the schema."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            key: dict(enumerate(feature["names"]))
            for key, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}
