"""How to read a data file, where it does not say so itself."""

import codecs
import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from tinsmith.errors import UsageError

CHOICES = {"train_on": ("answers", "all"), "data_format": ("text", "json", "csv", "xlsx", "parquet")}
# What every template is given anyway.
_TEMPLATE_INPUTS = ("messages", "tools", "documents", "add_generation_prompt")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class DataOptions:
    text_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    messages_field: str | None = None
    train_on: str = "answers"
    data_format: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    data_split: str | None = None
    data_subset: str | None = None
    skip_bad_records: bool | None = None
    template_option: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        template_variables(self.template_option)
        for field in fields(self):
            if (value := getattr(self, field.name)) == "":
                raise UsageError(f"{flag(field.name)} takes some text, not {value!r}")
            if value is not None and value not in CHOICES.get(field.name, (value,)):
                raise UsageError(f"{flag(field.name)} must be one of {', '.join(CHOICES[field.name])}, not {value!r}")
        if bool(self.prompt_field) != bool(self.completion_field):
            raise UsageError("--prompt-field and --completion-field go together; give both")
        if sum(map(bool, (self.text_field, self.prompt_field, self.messages_field))) > 1:
            raise UsageError("give only one of --text-field, --messages-field and --prompt-field")
        if self.separator and (len(self.separator.encode(errors="ignore")) != 1 or self.separator in '"\r\n'):
            raise UsageError(
                f"--delimiter takes one ASCII character other than a quote, or tab, not {self.delimiter!r}"
            )
        try:
            b"a".decode(codecs.lookup(self.encoding or "utf-8").name, errors="ignore")
        except (LookupError, ValueError):
            raise UsageError(f"--encoding {self.encoding} is unknown; try utf-8, cp1252 or shift_jis") from None

    @property
    def separator(self) -> str | None:
        """The character that `delimiter` stands for."""
        return self.delimiter and _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)


def template_variables(options: Iterable[str] | None) -> dict[str, Any]:
    """From each KEY=VALUE. A value is what it would be in JSON, in any letter case for truth values, or else text."""
    variables = {}
    for option in options or ():
        key, equals, value = option.partition("=")
        if not (equals and key.isidentifier()) or key in _TEMPLATE_INPUTS:
            raise UsageError(
                f"--template-option takes a variable of the chat template as KEY=VALUE, such as "
                f"enable_thinking=false, not {option!r}"
            )
        try:
            variables[key] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except (ValueError, RecursionError):
            variables[key] = value
    return variables


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
