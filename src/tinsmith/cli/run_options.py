"""The options of a run, which `finetune` and `plan` share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tinsmith.cli.data_options import add_data_options
from tinsmith.cli.parsing import flag
from tinsmith.data.sources import Source, read_source
from tinsmith.runs.config import KINDS, Options, as_names, as_path, overlay, read_config, settings_of
from tinsmith.runs.settings import DEFAULT_MODEL, OPTIONS, SMALL_LLAMA, Settings

FALLBACK_MODEL = "distilbert/distilgpt2"
SAMPLE = Path(__file__).with_name("demo_sample.jsonl")


def path_argument(text: str) -> Path:
    if not text:  # as from an unset shell variable; pathlib would take it for the working folder
        raise argparse.ArgumentTypeError("the path is empty; name a file or a folder")
    return as_path(text)


def model_argument(text: str) -> str:
    if not text.strip():  # likewise
        raise argparse.ArgumentTypeError("the name is empty; give a folder, or a model on the Hugging Face Hub")
    return text


_PARSERS: dict[type, Callable[[str], object]] = {Path: path_argument, tuple: as_names}


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that a configuration file or a saved run can lie underneath."""
    parser.add_argument(
        "--config", type=path_argument, metavar="FILE.toml", help="options from a file; flags win over it"
    )
    groups = {
        title: parser.add_argument_group(title) for title in dict.fromkeys(each.group for each in OPTIONS.values())
    }
    for name, option in OPTIONS.items():
        kind, default, meaning = KINDS[name], getattr(Settings, name, None), str(option.help)
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            how = {"type": _PARSERS.get(kind, kind), "metavar": option.metavar, "choices": option.choices or None}
        if name == "dtype":  # fp16 gets through, to be refused with the reason
            how |= {"choices": (*option.choices, "fp16"), "metavar": "{auto,bf16,fp32}"}
        if not (default is None or kind is bool or "(default" in meaning):
            meaning += f" (default: {default})"
        groups[option.group].add_argument(flag(name), help=meaning, **how)
    add_data_options(parser)


def given_options(arguments: argparse.Namespace) -> Options:
    """What the user asked for, in the file and over it in flags."""
    flags = {name: value for name in KINDS if (value := getattr(arguments, name)) is not None}
    return overlay(read_config(arguments.config) if arguments.config else {}, flags)


def source_of(settings: Settings) -> Source:
    return read_source(settings.data, settings.data_options, settings.eval_data, holds_out=settings.held_out != 0)


def with_defaults(options: Options) -> Settings:
    model = SMALL_LLAMA if options.get("from_scratch") else DEFAULT_MODEL
    return settings_of({"model": model, "data": SAMPLE} | options)
