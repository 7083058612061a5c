"""Private: what `tinsmith doctor` finds out, as plain data.

A report is made of parts, each a function that yields findings. They run in another process, so the one that keeps the
report never imports torch, and outlives whatever they do.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# What JSON can hold. A "failure" fails the part, "skipped" says why it does not apply, and "summary" is printed.
Finding = dict[str, Any]


class Part(NamedTuple):
    name: str
    function: str  # named, not imported. It takes a `Context` and the arguments, and yields findings and further parts
    arguments: tuple[str, ...] = ()
    is_alone: bool = False  # needs a process in which nothing else has run


class Context(NamedTuple):
    command: Callable[[Sequence[str]], int]  # `tinsmith` itself, which is a layer above this one
    scratch: Path  # an empty folder of the part's own
