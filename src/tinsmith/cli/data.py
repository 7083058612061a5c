"""`tinsmith data`."""

import argparse
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tinsmith import objectives
from tinsmith.cli import images
from tinsmith.cli.model_options import locate, open_named
from tinsmith.cli.options import add_data_options, data_options, model_argument, path_argument
from tinsmith.data.options import DataOptions
from tinsmith.data.records.types import PICTURE, Judged, Pair, Passage, Record, Text, as_parts
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.sources import Source, read_source
from tinsmith.diffusion.data.folder import is_image_folder
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import UsageError
from tinsmith.messages import printable
from tinsmith.runs.settings import check_held_out

# JSON allows these inside a string, but many programs take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("path", type=path_argument, metavar="PATH", help="a file, a folder, or a Hub data set as OWNER/NAME")
    counting = "also count this model's tokens, and show those trained on"
    option("--model", type=model_argument, metavar="ID|DIR", help=counting)
    option("--seq-len", type=int, metavar="N", help="most tokens in a row (default: as finetune)")
    option("--eval-data", type=path_argument, metavar="PATH", help="records to hold out, as in finetune")
    option("--held-out", type=int, metavar="N", help="how many to hold out, as in finetune")
    reading = "read the records as finetune does for this one (default: auto)"
    option("--objective", choices=("auto", *objectives.NAMES), default="auto", help=reading)
    option("--show", type=int, metavar="N", help="print this many rows in full, with --model")
    option("--dump", action="store_true", help="print every record, as one JSON object a line")
    images.add_reading_options(option)
    option("--resolution", type=int, metavar="N", help="of images and pictures (default: as finetune)")
    add_data_options(parser)


def run(arguments: argparse.Namespace) -> int:
    path, options = arguments.path, data_options(arguments)
    if arguments.model:
        of_images = is_pipeline(arguments.model)
    else:
        asked = any(getattr(arguments, name) is not None for name in (*images.READING_OPTIONS, "resolution"))
        of_images = asked or (not options.data_format and is_image_folder(path))
    notes, lines = (images.describe if of_images else _describe)(path, options, arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(printable("\n".join(notes)), file=sys.stderr if arguments.dump else sys.stdout)
    if arguments.dump:
        sys.stdout.writelines(lines)
    return 0


def _describe(path: Path, options: DataOptions, arguments: argparse.Namespace) -> tuple[list[str], Iterator[str]]:
    for option, value in (("--seq-len", arguments.seq_len), ("--show", arguments.show)):
        if value is not None and not (arguments.model and 0 < value < 2**31):
            raise UsageError(f"{option} counts {'from 1 to 2**31' if arguments.model else 'tokens, so give --model'}")
    location = arguments.model and locate(arguments.model)
    if location:
        images.refuse_images(arguments.model, path, options)
    check_held_out(arguments.held_out, arguments.eval_data)
    holds_out = arguments.held_out != 0
    source = read_source(path, options, arguments.eval_data, holds_out=holds_out, objective=arguments.objective)
    if not location:
        return source.notes(), _dump(source)

    from tinsmith.data.dataset import load_dataset, model_encoder

    files = open_named(location)
    lengths = row_lengths(arguments.seq_len, None if arguments.seq_len else files.context_length, location)
    encoder = model_encoder(source, files, arguments.resolution)
    dataset = load_dataset(source, encoder, lengths, arguments.held_out)
    notes, rows = [*dataset.notes, *dataset.examples], dataset.train
    if not arguments.seq_len and (loss := dataset.excessive_loss(lengths.reason)):
        notes.append(f"warning: {loss}, so a run stops unless it is given --seq-len")
    shown = range(min(arguments.show or 0, len(rows)))
    notes += [f"{rows.origin(each)}:{rows.shown(each, encoder, whole=True)}" for each in shown]
    return notes, _dump(source)


def _dump(source: Source) -> Iterator[str]:
    """A text file is one record, written piece by piece."""
    closing = ""
    for _, record in source.entries():
        if not isinstance(record, Passage):
            yield f"{closing}{_json(_with_parts(_fields(record), source) if source.pictures else _fields(record))}\n"
            closing = ""
            continue
        if record.opens_file:
            yield closing + '{"text": "'
            closing = '"}\n'
        yield _json(record.text)[1:-1]
    yield closing


def _fields(record: Record) -> dict[str, Any]:
    if isinstance(record, Text | Passage):
        return {"text": record.text}
    if isinstance(record, Judged):
        return _judged_fields(record)
    if isinstance(record, Pair):
        return {"prompt": record.prompt, "completion": record.completion}
    messages = [{"role": None, "content": None} | dict(sorted(message.items())) for message in record.messages]
    return {"messages": messages, **({"tools": record.tools} if record.tools else {})}


def _with_parts(value: Any, source: Source) -> Any:
    """Each text that holds pictures becomes a list of parts."""
    if isinstance(value, dict):
        return {key: _with_parts(each, source) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_parts(each, source) for each in value]
    return as_parts(value, source.album.part) if isinstance(value, str) and PICTURE.search(value) else value


def _judged_fields(record: Judged) -> dict[str, Any]:
    """In trl's layouts, which read back as the same record."""
    good, bad = (_fields(each) if each else {} for each in (record.good, record.bad))
    if not (good and bad):
        return (good or bad) | {"label": bool(good)}
    if record.is_text:
        return {"chosen": "".join(good.values()), "rejected": "".join(bad.values())}
    answer = "messages" if "messages" in good else "completion"
    answers = {"chosen": good.pop(answer), "rejected": bad[answer]}
    return good | answers


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).translate(_LINE_BREAKS)
