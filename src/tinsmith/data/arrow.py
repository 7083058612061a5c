"""Parquet files and Hub data sets, whose rows both come as Arrow batches."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from gzip import GzipFile
from pathlib import Path
from typing import Any

from tinsmith.data.files import FORMATS, DataFile, suffix_of
from tinsmith.data.library import InputError
from tinsmith.data.options import DataOptions
from tinsmith.errors import UsageError, missing_extra
from tinsmith.integrations.messages import first_line

_MOST_ROW_MIB = 16  # as for the records of other files
_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

Rows = Iterator[tuple[int, dict[str, Any]]]


def names_hub_data(path: Path) -> bool:
    """Like OWNER/NAME, and not like a mistyped path."""
    looks_like_a_file = path.suffix and suffix_of(path) in FORMATS
    return bool(_HUB_NAME.fullmatch(path.as_posix())) and not looks_like_a_file and not os.path.lexists(path.parent)


def parquet_rows(file: DataFile) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("reading Parquet", "pyarrow", "data") from None
    with file.opened() as opened, ExitStack() as cleanup:
        stream = opened
        if isinstance(opened, GzipFile):  # in which every step back would unzip from the start
            stream = cleanup.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(opened, stream)
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            yield from _rows(table.iter_batches(_BATCH_ROWS, use_threads=False), _label_names(table.schema_arrow))
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UsageError(f"{file.path} is not a whole Parquet file ({first_line(error)}); fetch it again") from None


def open_hub_data(name: str, options: DataOptions) -> Any:
    """`datasets` keeps what it downloads, and maps it into memory."""
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"{name} does not exist here, and reading it from the Hub", "datasets", "data") from None
    try:
        return datasets.load_dataset(name, options.data_subset, split=options.data_split or "train")
    except Exception as error:  # those of datasets, the Hub's client and an HTTP library, which share no base class
        raise UsageError(
            f"{name} does not exist here, and cannot be loaded from the Hub: {' '.join(str(error).split())[:400]} "
            "(check the path, or the name, --data-subset, --data-split and the network)"
        ) from error


def hub_rows(dataset: Any) -> Rows:
    return _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), _label_names(dataset.features.arrow_schema))


def _rows(batches: Iterable[Any], label_names: dict[str, dict[int, str]]) -> Rows:
    number = 0
    for batch in batches:
        if batch.nbytes > _MOST_ROW_MIB << 20:
            for index in range(batch.num_rows):
                if batch.slice(index, 1).nbytes > _MOST_ROW_MIB << 20:
                    cause = f"the record is larger than the limit of {_MOST_ROW_MIB} MiB; split it into several"
                    raise InputError(number + index + 1, cause)
        for row in batch.to_pylist():
            number += 1
            # A label outside the list, as -1 is, means that the row has none.
            labels = {key: names.get(row[key]) for key, names in label_names.items() if isinstance(row.get(key), int)}
            yield number, row | labels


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
