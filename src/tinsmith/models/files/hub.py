"""Files from the Hub or from its cache. The retries are the client's own.

Its errors are those of an HTTP library, which differs between its versions; hence the broad handlers.
"""

import fnmatch
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import constants, get_hf_file_metadata, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from tinsmith.models.files.folders import read_json

_TIMEOUT_SECONDS = 10
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Repository:
    """A model's folder, or its name on the Hub."""

    name: str
    hub: dict[str, Any] = field(default_factory=dict)  # the client's `revision`, `token` and `cache_dir`, if given
    cached_only: bool = False  # the Hub fails, so small files are looked for in the cache alone

    @classmethod
    def open(cls, name: str, **hub: Any) -> Self:
        repository = cls(name, hub)
        return replace(repository, cached_only=repository._only_the_cache_answers())

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return self.hub | {"local_files_only": self.cached_only}

    def fetch_first(self, *names: str) -> Path | None:
        """The first of these files that it has. None only where it is known to have none."""
        if Path(self.name).is_dir():
            return next((path for name in names if (path := Path(self.name, name)).is_file()), None)
        if self.cached_only:  # which spares the Hub only if the cache has the answer
            if found := next(filter(None, map(self._cached, names)), None):
                return found
            names = tuple(name for name in names if self._look_up(name) is None)
        for name in names:
            try:
                with suppress(RemoteEntryNotFoundError), showing_downloads():
                    return Path(huggingface_hub.hf_hub_download(self.name, name, **self.hub))
            except LocalEntryNotFoundError as error:  # a mirror's 404 lacks the header by which the client knows one
                cause = error.__cause__
                if not isinstance(cause, HfHubHTTPError) or cause.response.status_code != HTTPStatus.NOT_FOUND:
                    raise
        return None

    def fetch_optional(self, name: str) -> Path | None:
        """A run must not wait for a Hub that fails, over files that most models do not have."""
        return self._cached(name) if self.cached_only else self.fetch_first(name)

    def names(self, pattern: str) -> list[str]:
        """Of its files that match a glob, in order."""
        if Path(self.name).is_dir():
            return sorted(path.name for path in Path(self.name).glob(pattern))
        if self.cached_only and (config := self._cached(constants.CONFIG_NAME)):
            return Repository(str(config.parent)).names(pattern)
        listed = huggingface_hub.list_repo_files(
            self.name, revision=self.hub.get("revision"), token=self.hub.get("token")
        )
        return sorted(fnmatch.filter(listed, pattern))

    def ask(self, name: str, *, retry: bool) -> None:
        """Raises the client's error unless the Hub has the file."""
        url = huggingface_hub.hf_hub_url(self.name, name, revision=self.hub.get("revision"))
        get_hf_file_metadata(url, self.hub.get("token"), timeout=_TIMEOUT_SECONDS, retry_on_errors=retry)

    def _only_the_cache_answers(self) -> bool:
        """The client would retry each optional file, for over a minute in all.

        So a model that is whole in the cache costs one request, and one that is there in part one round of retries.
        """
        if Path(self.name).is_dir() or self._cached(constants.CONFIG_NAME) is None:
            return False
        with suppress(Exception):
            self.ask(constants.CONFIG_NAME, retry=False)
            return False
        index = self._cached(constants.SAFETENSORS_INDEX_FILE)
        weights = set(read_json(index)["weight_map"].values()) if index else {constants.SAFETENSORS_SINGLE_FILE}
        parts = (all(map(self._cached, weights)), any(map(self._cached, _TOKENIZER_FILES)))
        if not all(parts):
            try:
                self.ask(constants.CONFIG_NAME, retry=True)
                return False
            except Exception:
                if not any(parts):
                    raise
        return True

    def _look_up(self, name: str) -> object:
        """A path; None if the cache does not know the file; anything else if it knows that there is none."""
        return try_to_load_from_cache(self.name, name, self.hub.get("cache_dir"), self.hub.get("revision"))

    def _cached(self, name: str) -> Path | None:
        return Path(found) if isinstance(found := self._look_up(name), str) else None


def require_on_the_hub(repository: str, name: str) -> None:
    """Raises the client's error. A Hub that is busy is asked again, but not one that cannot be reached."""
    try:
        Repository(repository).ask(name, retry=False)
    except HfHubHTTPError as error:
        if error.response.is_client_error and error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
            raise
        Repository(repository).ask(name, retry=True)


def cached_snapshots(name: str) -> list[Path]:
    """The folder of each commit of a model that is in the cache."""
    return sorted(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*"))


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
