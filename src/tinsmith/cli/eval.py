"""`tinsmith eval`."""

import argparse
import gc
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith.checkpoint_models import as_model
from tinsmith.cli.data_options import add_data_options, data_options
from tinsmith.cli.images import EVAL_OPTIONS, add_eval_options, refuse_image_options, refuse_images, score_images
from tinsmith.cli.model_options import add_model_options, at_least, open_named, precision_for, running
from tinsmith.cli.parsing import flag
from tinsmith.cli.run_options import model_argument, path_argument
from tinsmith.data.options import template_variables
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.sources import read_source
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import UsageError, renaming
from tinsmith.evaluation.table import table
from tinsmith.messages import printable
from tinsmith.models.files.folders import local_folder
from tinsmith.runs.locating import locate_model, start_of_run

if TYPE_CHECKING:
    from tinsmith.evaluation.tasks import Tasks
    from tinsmith.models.opening import ModelFiles

_DEFAULT_SEQ_LEN = 1024
_DEFAULT_ROWS = 4
_TASK_OPTIONS = ("include_path", "num_fewshot", "limit", "apply_chat_template")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    option = parser.add_argument_group("scores").add_argument
    option("--data", type=path_argument, metavar="PATH", help="a file, folder or Hub data set to give the loss on")
    option("--tasks", nargs="+", metavar="NAMES", help="lm-eval's tasks, task files or folders, with commas between")
    option("--seq-len", type=at_least(1), metavar="N", help="tokens in a row (default: 1024 of text; whole examples)")
    option("--batch-size", type=at_least(1), metavar="N", help="rows at a time (default: 4 of data, 1 of a task)")
    option("--json", action="store_true", help="print one JSON object in place of the table")
    option = parser.add_mutually_exclusive_group().add_argument
    option(
        "--base",
        type=model_argument,
        metavar="ID|DIR",
        help="the model to compare with (default: the one that a run began from)",
    )
    option("--no-base", action="store_true", help="score a run alone")
    option = parser.add_argument_group("tasks").add_argument
    option(
        "--include-path", type=path_argument, metavar="DIR", help="a folder of task files, whose names --tasks may use"
    )
    option("--num-fewshot", type=at_least(0), metavar="N", help="examples in each prompt (default: the task's)")
    option("--limit", type=at_least(1), metavar="N", help="score only the first N items of each task")
    option("--apply-chat-template", action="store_true", default=None, help="put each prompt in the model's template")
    add_data_options(parser)
    add_eval_options(parser)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    if is_pipeline(arguments.model):
        began_from = start_of_run(local_folder(arguments.model) or Path())
        results = score_images(arguments, began_from, arguments.batch_size or _DEFAULT_ROWS)
    else:
        results = _score_language(arguments)
    if arguments.json:
        print(json.dumps(results[-1] | {"base": results[0] if len(results) > 1 else None}, indent=2))
    else:
        print(table(arguments.data.name if arguments.data else "", results))
    return 0


def _score_language(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    locate_model(as_model(arguments.model))
    refuse_image_options(arguments, EVAL_OPTIONS)
    source = None
    if arguments.data is not None:
        refuse_images(arguments.model, arguments.data, data_options(arguments))
        source = read_source(arguments.data, data_options(arguments), holds_out=False)

    from tinsmith.evaluation.perplexity import Perplexity

    files = open_named(arguments.model)
    models = [*_base(files, arguments), (arguments.model, files)]
    # The same for both, so that what differs is what training changed.
    precision = precision_for(files, arguments)
    quantize = arguments.quantize or (files.adapter.quantize if files.adapter else "none")
    held_as = str(precision.dtype).removeprefix("torch.") + ("" if quantize == "none" else f" and {quantize}")
    name, shortest = min(models, key=lambda model: model[1].context_length or sys.maxsize)
    lengths = row_lengths(arguments.seq_len, shortest.context_length, name, _DEFAULT_SEQ_LEN)
    perplexities = [None if source is None else Perplexity(source, each, lengths) for _, each in models]
    for line in perplexities[-1].notes if perplexities[-1] else ():
        print(printable(line), file=sys.stderr)
    tasks = _tasks(arguments, [each for _, each in models])

    results = []
    for (name, each), perplexity in zip(models, perplexities, strict=True):
        print(f"scoring {name} in {held_as} on {precision.device}", file=sys.stderr)
        scores: dict[str, Any] = {"model": name}
        with running(each, precision, quantize) as model:
            if tasks:  # first, on the model as transformers runs it
                with precision.computing():
                    scores["tasks"] = tasks.of(model, each.tokenizer, arguments.batch_size or 1)
            if perplexity:
                scores |= perplexity.of(model, precision, arguments.batch_size or _DEFAULT_ROWS)
        results.append(scores)
        if each is not files:
            del model  # so that the two need not fit at once
            gc.collect()
    return results


def _check(arguments: argparse.Namespace) -> None:
    if arguments.data is None and not _task_names(arguments):
        raise UsageError("there is nothing to score", "give --data PATH or --tasks NAMES")
    if arguments.tasks and not _task_names(arguments):
        raise UsageError("--tasks names no task", "name one, or leave it out")
    for name, needed in (("seq_len", "data"), *((name, "tasks") for name in _TASK_OPTIONS)):
        if getattr(arguments, name) is not None and getattr(arguments, needed) is None:
            raise UsageError(f"{flag(name)} is for --{needed}", "leave it out")
    if arguments.include_path and not arguments.include_path.is_dir():
        raise UsageError(f"{arguments.include_path} is not a folder", "check --include-path")


def _task_names(arguments: argparse.Namespace) -> list[str]:
    return [name.strip() for names in arguments.tasks or () for name in names.split(",") if name.strip()]


def _tasks(arguments: argparse.Namespace, models: list["ModelFiles"]) -> "Tasks | None":
    if not (names := _task_names(arguments)):
        return None

    from tinsmith.data.chat.encoder import ChatEncoder
    from tinsmith.evaluation.tasks import TaskOptions, Tasks

    for files in models if arguments.apply_chat_template else ():
        # lm-eval then finds in the tokenizer the template that training would use.
        variables = template_variables(arguments.template_option)
        ChatEncoder(files.tokenizer, files.stop_ids, variables).template.keep_as_defaults(None)
    given = {name: value for name in _TASK_OPTIONS if (value := getattr(arguments, name)) is not None}
    return Tasks(names, TaskOptions(**given))


def _base(files: "ModelFiles", arguments: argparse.Namespace) -> list[tuple[str, "ModelFiles"]]:
    name = None if arguments.no_base else arguments.base or files.base or start_of_run(Path(files.location))
    try:
        with renaming(model="base"):
            return [(name, open_named(name))] if name else []
    except UsageError:
        if arguments.base:
            raise
        print(f"the run's base, {name}, cannot be opened; to compare with it, give --base", file=sys.stderr)
        return []
