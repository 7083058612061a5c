"""The options about data, which every command that reads some shares."""

import argparse

from tinsmith.cli.parsing import flag
from tinsmith.data.options import CHOICES, DataOptions

_OPTIONS = {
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


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that a configuration file can lie underneath."""
    group = parser.add_argument_group("reading the data")
    for name, (metavar, meaning) in _OPTIONS.items():
        group.add_argument(flag(name), metavar=metavar, choices=CHOICES.get(name), help=meaning)
    skipping = "go on without the records that cannot be read, or that the chat template cannot carry"
    group.add_argument("--skip-bad-records", action=argparse.BooleanOptionalAction, help=skipping)
    add_template_option(group)


def add_template_option(group: "argparse._ArgumentGroup") -> None:
    meaning = "a variable for the chat template, such as enable_thinking=false; repeat it for several"
    group.add_argument("--template-option", action=_Repeated, metavar="KEY=VALUE", help=meaning)


class _Repeated(argparse.Action):
    def __call__(self, parser: object, arguments: argparse.Namespace, value: object, flag: str | None = None) -> None:
        setattr(arguments, self.dest, (*(getattr(arguments, self.dest) or ()), value))


def data_options(arguments: argparse.Namespace) -> DataOptions:
    given = {name: getattr(arguments, name) for name in vars(DataOptions())}
    return DataOptions(**{name: value for name, value in given.items() if value is not None})
