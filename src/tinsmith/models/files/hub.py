"""Files from the Hub or from its cache. The retries are the client's own.

Its errors are those of an HTTP library, which differs between its versions; hence the broad handlers.
`hub` has its options `revision`, `token` and `cache_dir`, where they are given.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

_TIMEOUT_SECONDS = 10
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def only_the_cache_answers(location: str, **hub: Any) -> bool:
    """Whether a model's small files are to be looked for in the cache alone, since the Hub fails.

    The client would retry each optional file, for over a minute in all. So a model that is whole in the cache costs
    one request, and one that is there in part costs one round of retries.
    """
    if Path(location).is_dir() or _cached(location, constants.CONFIG_NAME, hub) is None:
        return False
    with suppress(Exception):
        _ask(location, constants.CONFIG_NAME, hub, retry=False)
        return False
    parts = (_has_weights(location, hub), any(_cached(location, name, hub) for name in _TOKENIZER_FILES))
    if not all(parts):
        try:
            _ask(location, constants.CONFIG_NAME, hub, retry=True)
            return False
        except Exception:
            if not any(parts):
                raise
    return True


def fetch_first(location: str, names: Sequence[str], *, cached_only: bool, **hub: Any) -> Path | None:
    """The first of these files that a folder or a repository has. None only where it is known to have none.

    `cached_only` spares the Hub only if the cache has the answer.
    """
    if Path(location).is_dir():
        return next((path for name in names if (path := Path(location, name)).is_file()), None)
    if cached_only:
        known = [_in_cache(location, name, hub) for name in names]
        if found := [each for each in known if isinstance(each, str)]:
            return Path(found[0])
        names = [name for name, each in zip(names, known, strict=True) if each is None]
    for name in names:
        try:
            with suppress(RemoteEntryNotFoundError), showing_downloads():
                return Path(huggingface_hub.hf_hub_download(location, name, **hub))
        except LocalEntryNotFoundError as error:  # a mirror's 404 lacks the header by which the client knows one
            cause = error.__cause__
            if not isinstance(cause, HfHubHTTPError) or cause.response.status_code != HTTPStatus.NOT_FOUND:
                raise
    return None


def require_on_the_hub(repository: str, name: str) -> None:
    """Raises the client's error. A Hub that is busy is asked again, but not one that cannot be reached."""
    try:
        _ask(repository, name, {}, retry=False)
    except HfHubHTTPError as error:
        if error.response.is_client_error and error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
            raise
        _ask(repository, name, {}, retry=True)


def _ask(repository: str, name: str, hub: Mapping[str, Any], *, retry: bool) -> None:
    url = huggingface_hub.hf_hub_url(repository, name, revision=hub.get("revision"))
    huggingface_hub.get_hf_file_metadata(url, hub.get("token"), timeout=_TIMEOUT_SECONDS, retry_on_errors=retry)


def _in_cache(repository: str, name: str, hub: Mapping[str, Any]) -> object:
    """A path; None if the cache does not know the file; anything else if it knows that there is none."""
    return huggingface_hub.try_to_load_from_cache(repository, name, hub.get("cache_dir"), hub.get("revision"))


def _cached(repository: str, name: str, hub: Mapping[str, Any]) -> Path | None:
    found = _in_cache(repository, name, hub)
    return Path(found) if isinstance(found, str) else None


def _has_weights(repository: str, hub: Mapping[str, Any]) -> bool:
    names = {constants.SAFETENSORS_SINGLE_FILE}
    if index := _cached(repository, constants.SAFETENSORS_INDEX_FILE, hub):
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    return all(_cached(repository, name, hub) for name in names)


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
