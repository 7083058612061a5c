"""What became of a source's records as they were cut into rows. It is cached with the tokens."""

import json
from dataclasses import dataclass, field
from typing import Any

from tinsmith.data.counts import BadRecords, Count, Origins, notes_on
from tinsmith.errors import Phrase, Setting, UsageError


@dataclass
class TokenStats:
    truncated: Count = field(default_factory=Count)
    prompt_too_long: Count = field(default_factory=Count)
    too_short: Count = field(default_factory=Count)
    folded: Count = field(default_factory=Count)
    escaped: Count = field(default_factory=Count)
    bad: BadRecords = field(default_factory=BadRecords)
    longest: int = 0  # the inputs that an example needs
    # These are of the examples to train on.
    targets: int = 0
    lost_targets: int = 0
    thinking: list[bool] = field(default_factory=list)  # whether some have reasoning, and whether some have none
    added_tokens: list[int] = field(default_factory=list)  # the tokenizer's that they use

    def notes(self, origins: Origins, limit: str) -> list[str]:
        """`limit` says what an example is cut to."""
        counts = {
            f"skipped # whose prompt alone fills {limit}": self.prompt_too_long,
            f"truncated # to {limit}": self.truncated,
            "skipped # too short to train on, with under two tokens": self.too_short,
            "in #, messages are joined to the user's, as the chat template takes no system message or wants roles to "
            "alternate": self.folded,
            "in #, a control token that was typed is read as text": self.escaped,
        }
        return notes_on(counts, origins) + self.bad.notes(origins)

    def to_json(self) -> str:
        """Errors are stored as data, so that whoever loads them spells their settings in its own way."""
        return json.dumps(self, default=_tagged)

    @staticmethod
    def from_json(text: str) -> "TokenStats":
        stats: TokenStats = json.loads(text, object_hook=lambda fields: _TYPES[fields.pop("type")](**fields))
        return stats


_TYPES: dict[str, Any] = {each.__name__: each for each in (TokenStats, Count, BadRecords, UsageError, Setting)}
_TYPES["Phrase"] = lambda parts: Phrase("{}" * len(parts), *parts)


def _tagged(value: Any) -> dict[str, Any]:
    if isinstance(value, UsageError):
        return {"type": "UsageError", "cause": value.cause, "remedy": value.remedy}
    return {"type": type(value).__name__, **vars(value)}
