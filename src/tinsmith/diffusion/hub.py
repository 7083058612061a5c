"""A pipeline's files on the Hub. A repository holds the same weights several times, so they are fetched by name.

The client's errors are those of an HTTP library, which differs between its versions; hence the broad handlers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from tinsmith.errors import UsageError
from tinsmith.messages import first_line
from tinsmith.models.files.hub import require_on_the_hub, showing_downloads

_TIMEOUT_SECONDS = 10


def is_cached(name: str, file: str) -> bool:
    try:
        return isinstance(huggingface_hub.try_to_load_from_cache(name, file), str)
    except (OSError, ValueError):  # a name that the Hub would not allow, for one
        return False


def lists(name: str, file: str) -> bool:
    """False too where the Hub does not say."""
    try:
        try:
            require_on_the_hub(name, file)
        except GatedRepoError:  # which still shows anyone the names of its files
            files = huggingface_hub.model_info(name, timeout=_TIMEOUT_SECONDS).siblings or ()
            return any(each.rfilename == file for each in files)
    except Exception:
        return False
    return True


def fetch_small(name: str, patterns: list[str], commit: str | None = None) -> Path:
    """Returns the folder of the commit, which by default is the newest. Indexes of shards come with their weights."""
    unwanted = ["*.index.*", "*/.*"]
    with _fetching(name):
        folder = huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=patterns, ignore_patterns=unwanted
        )
    return Path(str(folder))


def fetch_file(name: str, file: str, commit: str) -> bool:
    """Into the folder of the commit. False if the repository has no such file."""
    with _fetching(name), showing_downloads():
        try:
            huggingface_hub.hf_hub_download(name, file, revision=commit)
        except RemoteEntryNotFoundError:
            return False
    return True


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise UsageError(
            f"{name} is gated; accept its terms on its page of the Hub, and then run `hf auth login`"
        ) from error
    except Exception as error:
        raise UsageError(
            f"cannot fetch {name}: {first_line(error)}. Check the name, the network and the free disk space, "
            "or give --model a folder"
        ) from error
