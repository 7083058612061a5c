"""Keeps what was recorded for each shape, and why the rest runs eagerly."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from tinsmith.replay.calls import NotReplayableError

_MOST_ENTRIES = 256  # a layer's tapes take a third of a MiB


class Shelf:
    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, Any] = OrderedDict()
        self.refusals: list[str] = []

    def get(self, key: Hashable) -> Any:
        if (entry := self.entries.get(key)) is not None:
            self.entries.move_to_end(key)
        return entry

    def put(self, key: Hashable, entry: Any) -> None:
        """The entry that was used longest ago makes room."""
        self.entries[key] = entry
        if len(self.entries) > _MOST_ENTRIES:
            self.entries.popitem(last=False)

    def refuse(self, error: Exception) -> str:
        """Returns the reason. An error of any class can be one, since the eager pass will raise it again if need be."""
        text = next(iter(str(error).splitlines()), "")
        reason = text if isinstance(error, NotReplayableError) else f"recording it failed: {text or repr(error)}"
        if reason not in self.refusals:
            self.refusals.append(reason)
        return reason
