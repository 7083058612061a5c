"""Progress while weights come from the Hub."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars


@contextmanager
def showing_downloads() -> Iterator[None]:
    """On a terminal. The client's bars go off with those of transformers, and a file of weights may take an hour."""
    if constants.HF_HUB_DISABLE_PROGRESS_BARS or not sys.stderr.isatty() or not are_progress_bars_disabled():
        yield
        return
    enable_progress_bars()
    try:
        yield
    finally:
        disable_progress_bars()
