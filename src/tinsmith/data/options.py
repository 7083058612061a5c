"""How to read a data file, where it does not say so itself."""

import codecs
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tinsmith.errors import Phrase, Setting, UsageError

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
        for name, value in vars(self).items():
            if value == "":
                raise UsageError(Phrase("{} takes some text, not {!r}", Setting(name), value))
            if value is not None and value not in (choices := CHOICES.get(name, (value,))):
                raise UsageError(Phrase("{} must be one of {}, not {!r}", Setting(name), ", ".join(choices), value))
        if bool(self.prompt_field) != bool(self.completion_field):
            raise UsageError(Phrase("{prompt_field} and {completion_field} go together"), "give both")
        if sum(map(bool, (self.text_field, self.prompt_field, self.messages_field))) > 1:
            raise UsageError(Phrase("give only one of {text_field}, {messages_field} and {prompt_field}"))
        if self.separator and (len(self.separator.encode(errors="ignore")) != 1 or self.separator in '"\r\n'):
            takes = "one ASCII character other than a quote, or tab"
            raise UsageError(Phrase("{delimiter} takes {}, not {!r}", takes, self.delimiter))
        try:
            b"a".decode(codecs.lookup(self.encoding or "utf-8").name, errors="ignore")
        except (LookupError, ValueError):
            cause = Phrase("{} is unknown", Setting("encoding", self.encoding))
            raise UsageError(cause, "try utf-8, cp1252 or shift_jis") from None

    @property
    def separator(self) -> str | None:
        """The character that `delimiter` stands for."""
        return self.delimiter and _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)


def template_variables(options: Iterable[str] | None) -> dict[str, Any]:
    """Parses each KEY=VALUE. A value is read as JSON, with truth values in any letter case, or else as text."""
    variables = {}
    for option in options or ():
        key, equals, value = option.partition("=")
        if not (equals and key.isidentifier()) or key in _TEMPLATE_INPUTS:
            form = "a variable of the chat template as KEY=VALUE, such as enable_thinking=false"
            raise UsageError(Phrase("{template_option} takes {}, not {!r}", form, option))
        try:
            variables[key] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except (ValueError, RecursionError):
            variables[key] = value
    return variables
