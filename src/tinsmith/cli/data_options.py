"""The options about data, which every command that reads some shares."""

import argparse

from tinsmith.data.options import CHOICES, DataOptions, flag

_OPTIONS = {
    "text_field": ("NAME", "train on this field or column as plain text"),
    "prompt_field": ("NAME", "the field that holds the prompt; several, with commas between, are joined"),
    "completion_field": ("NAME", "the field that holds the answer"),
    "messages_field": ("NAME", "the field that holds a conversation"),
    "train_on": (None, "which tokens of a prompt and its answer carry a loss (default: answers)"),
    "data_format": (None, "what the files hold (default: told by name and content)"),
    "delimiter": ("CHAR", "what stands between a table's cells, such as ';' or tab (default: told by the header)"),
    "encoding": ("NAME", "of files that are not Unicode, such as cp1252"),
    "data_split": ("NAME", "the split of a Hub data set (default: train)"),
    "data_subset": ("NAME", "the subset of a Hub data set"),
}


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that a configuration file can lie underneath."""
    group = parser.add_argument_group("reading the data")
    for name, (metavar, meaning) in _OPTIONS.items():
        group.add_argument(flag(name), metavar=metavar, choices=CHOICES.get(name), help=meaning)


def data_options(arguments: argparse.Namespace) -> DataOptions:
    return DataOptions(**{name: value for name in _OPTIONS if (value := getattr(arguments, name, None)) is not None})
