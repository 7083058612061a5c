"""The options that commands share: those of a run, and those that say how data is read."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tinsmith.cli.parsing import flag
from tinsmith.data.options import CHOICES, DataOptions
from tinsmith.data.sources import Source, read_source
from tinsmith.diffusion.defaults import DESCRIPTION, image_settings, is_image_run
from tinsmith.runs.config import KINDS, REPEATED, Options, as_names, as_path, overlay, read_config, settings_of
from tinsmith.runs.settings import DEFAULT_MODEL, OPTIONS, SMALL_LLAMA, Settings

FALLBACK_MODEL = "distilbert/distilgpt2"
SAMPLE = Path(__file__).with_name("demo_sample.jsonl")

_DATA_OPTIONS = {
    "text_field": ("NAME", "train on this field or column as plain text"),
    "prompt_field": ("NAME", "the field that holds the prompt; several, with commas between, are joined"),
    "completion_field": ("NAME", "the field that holds the answer"),
    "messages_field": ("NAME", "the field that holds a conversation"),
    "train_on": (None, "which tokens of a prompt and its answer carry a loss (default: answers)"),
    "data_format": (None, "what the files hold (default: told by name and content)"),
    "delimiter": ("CHAR", "what stands between a table's cells, such as ';' or tab (default: told by the header)"),
    "encoding": ("NAME", "of files that are not Unicode, such as cp1252"),
    "data_split": ("NAME", "the split of a Hub data set (default: train) or of a folder, or a workbook's sheet"),
    "data_subset": ("NAME", "the subset of a Hub data set"),
}


def path_argument(text: str) -> Path:
    if not text:  # as from an unset shell variable; pathlib would take it for the working folder
        raise argparse.ArgumentTypeError("the path is empty; name a file or a folder")
    return as_path(text)


def model_argument(text: str) -> str:
    if not text.strip():  # likewise
        raise argparse.ArgumentTypeError("the name is empty; give a folder, or a model on the Hugging Face Hub")
    return text


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return number


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that a configuration file or a saved run can lie underneath."""
    meaning = "options from a file; flags win over it"
    parser.add_argument("--config", type=path_argument, metavar="FILE.toml", help=meaning)
    titles = dict.fromkeys(each.group for each in OPTIONS.values())
    parsers: dict[type, Callable[[str], object]] = {Path: path_argument, tuple: as_names}
    groups = {title: parser.add_argument_group(title) for title in titles}
    groups["diffusion models"].description = DESCRIPTION
    for name, option in OPTIONS.items():
        kind, default, meaning = KINDS[name], getattr(Settings, name, None), str(option.help)
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            how = {"type": parsers.get(kind, kind), "metavar": option.metavar, "choices": option.choices or None}
        if name in REPEATED:
            how = {"action": "append", "metavar": option.metavar}
        if name == "dtype":  # fp16 gets through, to be refused with the reason
            how |= {"choices": (*option.choices, "fp16"), "metavar": "{auto,bf16,fp32}"}
        if not (default is None or kind is bool or "(default" in meaning):
            meaning += f" (default: {default})"
        groups[option.group].add_argument(flag(name), help=meaning, **how)
    add_data_options(parser)


def given_flags(arguments: argparse.Namespace, names: Iterable[str]) -> Options:
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def given_options(arguments: argparse.Namespace) -> Options:
    """What the user asked for, in the file and over it in flags."""
    return overlay(read_config(arguments.config) if arguments.config else {}, given_flags(arguments, KINDS))


def source_of(settings: Settings) -> Source:
    paths, holds_out = (settings.data, settings.data_options, settings.eval_data), settings.held_out != 0
    return read_source(*paths, holds_out=holds_out, objective=settings.objective)


def with_defaults(options: Options, *, saved: bool = False) -> Settings:
    if is_image_run(options):
        return image_settings({"data": SAMPLE} | options, saved=saved)
    model = SMALL_LLAMA if options.get("from_scratch") else DEFAULT_MODEL
    return settings_of({"model": model, "data": SAMPLE} | options)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that a configuration file can lie underneath."""
    group = parser.add_argument_group("reading the data")
    for name, (metavar, meaning) in _DATA_OPTIONS.items():
        group.add_argument(flag(name), metavar=metavar, choices=CHOICES.get(name), help=meaning)
    skipping = "go on without the records that cannot be read, or that the chat template cannot carry"
    group.add_argument("--skip-bad-records", action=argparse.BooleanOptionalAction, help=skipping)
    add_template_option(group)


def add_template_option(group: "argparse._ArgumentGroup") -> None:
    meaning = "a variable for the chat template, such as enable_thinking=false; repeat it for several"
    group.add_argument("--template-option", action="append", metavar="KEY=VALUE", help=meaning)


def data_options(arguments: argparse.Namespace) -> DataOptions:
    return DataOptions(**given_flags(arguments, vars(DataOptions())))
