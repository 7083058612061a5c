"""Which back end the ops use."""

import contextlib
import os
from collections.abc import Iterator

from tinsmith.errors import UsageError

_NAMES = ("auto", "native", "torch", "emulator")
# Not kept per thread: autograd recomputes a checkpointed forward pass on a thread of its own.
_chosen: str | None = None


def current_backend() -> str:
    """The name of the back end in force: that of `use_backend`, or else `TINSMITH_BACKEND`, or else "auto"."""
    if _chosen is not None:
        return _chosen
    return _checked(os.environ.get("TINSMITH_BACKEND") or "auto", "TINSMITH_BACKEND")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op of the process on one back end, for the length of a `with` block.

    - `auto`: the fastest that passed its self-test. This is the default, unless `TINSMITH_BACKEND` names another.
    - `native`: Tinsmith's kernel, or an error.
    - `torch`: the portable path, in plain torch ops.
    - `emulator`: CPU tensors through the Metal launch code and source. Developer builds only.

    Raises:
        UsageError: `name` is none of these.
    """
    global _chosen
    before, _chosen = _chosen, _checked(name, "the back end")
    try:
        yield
    finally:
        _chosen = before


def _checked(name: str, subject: str) -> str:
    if name not in _NAMES:
        raise UsageError(f"{subject} must be one of {', '.join(_NAMES)}; got {name!r}")
    return name
