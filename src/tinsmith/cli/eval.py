"""`tinsmith eval`."""

import argparse
import gc
import json
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tinsmith import objectives
from tinsmith.cli import images
from tinsmith.cli.model_options import add_model_options, locate, open_named, precision_for, running
from tinsmith.cli.options import add_data_options, at_least, data_options, given_flags, model_argument, path_argument
from tinsmith.cli.parsing import flag
from tinsmith.data.options import template_variables
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.sources import read_source
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import UsageError, renaming
from tinsmith.messages import note
from tinsmith.models.files.folders import local_folder
from tinsmith.runs.locating import resolution_of_run, start_of_run

if TYPE_CHECKING:
    from tinsmith.diffusion.families.base import Pipeline
    from tinsmith.evaluation.tasks import Tasks
    from tinsmith.models.opening import ModelFiles

T = TypeVar("T", bound="ModelFiles | Pipeline")
Scores = dict[str, Any]  # one model's, as --json prints them
Figures = dict[tuple[str, str], tuple[Any, Any]]  # for a file or a task and a metric, a value and its standard error
_DEFAULT_SEQ_LEN = 1024
_DEFAULT_ROWS = 4
_OF_DATA = ("perplexity", "loss", "tokens", "accuracy", "margin", "reward_accuracy", "reward_margin", "rows")
_TASK_OPTIONS = ("include_path", "num_fewshot", "limit", "apply_chat_template")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    option = parser.add_argument_group("scores").add_argument
    option("--data", type=path_argument, metavar="PATH", help="a file, folder or Hub data set to give the loss on")
    option("--tasks", nargs="+", metavar="NAMES", help="lm-eval's tasks, task files or folders, with commas between")
    option("--seq-len", type=at_least(1), metavar="N", help="tokens in a row (default: 1024 of text; whole examples)")
    option("--batch-size", type=at_least(1), metavar="N", help="rows at a time (default: 4 of data, 1 of a task)")
    option("--objective", choices=("auto", *objectives.NAMES), help="read --data as finetune does for this one")
    option("--beta", type=float, metavar="X", help="the scale of a preference file's reward margin (default: 0.1)")
    option("--json", action="store_true", help="print one JSON object in place of the table")
    option = parser.add_mutually_exclusive_group().add_argument
    comparing = "the model to compare with (default: the one that a run began from)"
    option("--base", type=model_argument, metavar="ID|DIR", help=comparing)
    option("--no-base", action="store_true", help="score a run alone")
    option = parser.add_argument_group("tasks").add_argument
    including = "a folder of task files, whose names --tasks may use"
    option("--include-path", type=path_argument, metavar="DIR", help=including)
    option("--num-fewshot", type=at_least(0), metavar="N", help="examples in each prompt (default: the task's)")
    option("--limit", type=at_least(1), metavar="N", help="score only the first N items of each task")
    option("--apply-chat-template", action="store_true", default=None, help="put each prompt in the model's template")
    add_data_options(parser)
    images.add_options(parser, "eval")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    results = _score_images(arguments) if is_pipeline(arguments.model) else _score_language(arguments)
    if arguments.json:
        print(json.dumps(results[-1] | {"base": results[0] if len(results) > 1 else None}, indent=2))
    else:
        print(_table(arguments.data.name if arguments.data else "", results))
    return 0


def _score_language(arguments: argparse.Namespace) -> list[Scores]:
    locate(arguments.model)
    source = None
    if arguments.data is not None:
        images.refuse_images(arguments.model, arguments.data, data_options(arguments))
        objective = arguments.objective or "auto"
        source = read_source(arguments.data, data_options(arguments), holds_out=False, objective=objective)
    has_pictures = source is not None and bool(source.pictures)
    images.refuse_image_options(arguments, images.EVAL_OPTIONS, has_pictures=has_pictures)
    is_judged = source is not None and source.stats.judged > 0
    if arguments.beta is not None and not (is_judged and 0 < arguments.beta < math.inf):
        raise UsageError("--beta is a finite number above 0, for --data with preferences", "leave it out")

    from tinsmith.evaluation.perplexity import Perplexity
    from tinsmith.evaluation.preferences import Agreement
    from tinsmith.models.patching import patch

    files = open_named(arguments.model)
    base = _base(arguments, files.base or start_of_run(Path(files.location)), open_named)
    models = _in_turn(base, arguments.model, files)
    # The same for both, so that what differs is what training changed.
    precision = precision_for(arguments, files)
    quantize = files.scheme(arguments.quantize)
    held_as = str(precision.dtype).removeprefix("torch.") + ("" if quantize == "none" else f" and {quantize}")
    name, shortest = min(models, key=lambda model: model[1].context_length or sys.maxsize)
    lengths = row_lengths(arguments.seq_len, shortest.context_length, name, _DEFAULT_SEQ_LEN)
    kind = Agreement if is_judged else Perplexity
    side = (images.side_of(arguments.resolution) or resolution_of_run(Path(files.location))) if has_pictures else None
    scorers = [None if source is None else kind(source, each, lengths, side) for _, each in models]
    for line in scorers[-1].notes if scorers[-1] else ():
        note(line)
    tasks = _tasks(arguments, [each for _, each in models])

    results: list[Scores] = []
    for (name, each), scorer in zip(models, scorers, strict=True):
        note(f"scoring {name} in {held_as} on {precision.device}")
        scores: Scores = {"model": name}
        # Unasked, the layers that a base's publisher left unquantized stay so, as they do in training.
        asked = arguments.quantize if each.scheme(None) == quantize else quantize
        if scorer:
            scorer.see(precision, arguments.cache_dir)
        with running(each, precision, asked, arguments.stream_weights) as model:
            patch(model, replay=arguments.replay != "off")
            if tasks:
                with precision.computing():
                    scores["tasks"] = tasks.of(model, each.tokenizer, arguments.batch_size or 1)
            if scorer:
                scores |= scorer.of(model, precision, arguments.batch_size or _DEFAULT_ROWS)
        if results and isinstance(scorer, Agreement) and isinstance(scorers[0], Agreement):
            scores |= scorer.against(scorers[0], arguments.beta)
        results.append(scores)
        if each is not files:
            del model  # so that the two need not fit at once
            gc.collect()
    return results


def _score_images(arguments: argparse.Namespace) -> list[Scores]:
    images.refuse_text_options(arguments, ("tasks", "seq_len", "objective", "beta"))
    width = images.side_of(arguments.resolution)
    examples, notes = images.examples_in(arguments.data, arguments, data_options(arguments))
    examples = [each for each in examples if not each.is_class]
    pipeline = images.open_quietly(arguments.model)

    from tinsmith.diffusion.data.dataset import ImageSet, crop_examples
    from tinsmith.diffusion.task import denoising_loss

    geometry = pipeline.geometry()
    side, _ = geometry.checked(width)
    held_out = ImageSet(side, [], crop_examples(examples, side, geometry.multiple))
    if pipeline.adapter and not (arguments.base or arguments.no_base):
        base = [(pipeline.name, replace(pipeline, adapters={}))]  # the same files, so the same revision on the Hub
    else:
        base = _base(arguments, start_of_run(local_folder(arguments.model) or Path()), images.open_quietly)
    # The same for both, so that what differs is what training changed.
    quantize = arguments.quantize or (pipeline.adapter.quantize if pipeline.adapter else "none")
    for line in (*held_out.notes, *notes):
        note(line)
    precision, batch_size, results = precision_for(arguments), arguments.batch_size or _DEFAULT_ROWS, []
    for name, each in _in_turn(base, arguments.model, pipeline):
        with images.running(each, arguments, quantize) as loader:
            note(f"scoring {name} on {precision.device}")
            loss = denoising_loss(loader, held_out, precision, batch_size, arguments.cache_dir)
        if loss is None:
            raise UsageError(f"the loss of {name} is not finite", "check its weights, or give --dtype bf16 or fp32")
        results.append({"model": name, "loss": loss, "images": len(examples)})
    return results


def _check(arguments: argparse.Namespace) -> None:
    if arguments.data is None and not _task_names(arguments):
        raise UsageError("there is nothing to score", "give --data PATH or --tasks NAMES")
    if arguments.tasks and not _task_names(arguments):
        raise UsageError("--tasks names no task", "name one, or leave it out")
    for name, needed in (("seq_len", "data"), ("objective", "data"), *((name, "tasks") for name in _TASK_OPTIONS)):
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
    from tinsmith.evaluation.tasks import Tasks

    for files in models if arguments.apply_chat_template else ():
        # lm-eval then finds in the tokenizer the template that training would use.
        variables = template_variables(arguments.template_option)
        ChatEncoder(files.tokenizer, files.stop_ids, variables).template.keep_as_defaults(None)
    return Tasks(names, **given_flags(arguments, _TASK_OPTIONS))


def _base(arguments: argparse.Namespace, start: str | None, opener: Callable[[str], T]) -> list[tuple[str, T]]:
    """The model to compare with, opened, if there is one. `start` is the one that the run began from."""
    name = None if arguments.no_base else arguments.base or start
    try:
        with renaming(model="base"):
            return [(name, opener(name))] if name else []
    except UsageError:
        if arguments.base:
            raise
        note(f"the run's base, {name}, cannot be opened; to compare with it, give --base")
        return []


def _in_turn(base: list[tuple[str, T]], name: str, trained: T) -> list[tuple[str, T]]:
    """The base, which is quantized in the dtype that the adapter's was, and then the trained model."""
    dtype = trained.adapter.dtype if trained.adapter else None
    compared = [(label, replace(each, quantized_from=dtype)) for label, each in base]
    return [*compared, (name, trained)]


def _table(data_name: str, models: list[Scores]) -> str:
    """With two models, the base and then the run, a last column gives the change."""
    columns = [_figures(data_name, scores) for scores in models]
    compares = len(models) == 2
    names = [f"{models[0]['model']} (base)", models[1]["model"], "change"] if compares else [models[0]["model"]]
    lines = [["", "", *names]]
    for key in columns[-1]:
        figures = [column.get(key, (None, None)) for column in columns]
        cells = [_number(value) + ("" if error is None else f" +- {error:.4f}") for value, error in figures]
        if compares:
            before, after = (value for value, _ in figures)
            cells.append("" if before is None or after is None else _number(after - before, "+"))
        lines.append([*key, *cells])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    formats = [f"{'<' if place < 2 else '>'}{width}" for place, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)


def _figures(data_name: str, scores: Scores) -> Figures:
    figures: Figures = {(data_name, key): (scores[key], None) for key in _OF_DATA if key in scores}
    for task, metrics in scores.get("tasks", {}).items():
        for key, value in metrics.items():
            name, comma, filter_name = key.partition(",")
            if not name.endswith("_stderr"):
                figures[task, key] = (value, metrics.get(f"{name}_stderr{comma}{filter_name}"))
    return figures


def _number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign},}" if isinstance(value, int) else f"{value:{sign}.4f}"
