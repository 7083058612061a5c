"""A pipeline's files, in a folder or on the Hub, where the same weights lie several times and are fetched by name."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import first_line, some_of
from tinsmith.models.files.folders import read_json
from tinsmith.models.files.hub import Repository, require_on_the_hub

if TYPE_CHECKING:  # these import torch
    import torch

    from tinsmith.models.adapters.folder import SavedAdapter
    from tinsmith.models.files.stored_tensor import Tensors

CONFIG = "config.json"
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
_VARIANTS = ("", ".bf16", ".fp16")
_WEIGHTS = ("{}{}.safetensors", "{}.safetensors.index{}.json")  # of a stem and a variant
_TIMEOUT_SECONDS = 10


class Checkpoint(Protocol):
    """A single file, whose weights take the place of a pipeline's own."""

    path: Path
    origin: str  # that pipeline: a folder, or a name on the Hub
    views: dict[str, "Tensors"]  # by component


@dataclass(frozen=True, eq=False)
class PipelineFiles:
    name: str  # a folder, a single file, or a name on the Hub; of an adapter, its base's
    folder: Path  # for the Hub, one commit's folder in the cache, with only the files that were asked for
    index: dict[str, Any]  # model_index.json
    adapters: dict[str, "SavedAdapter"] = field(default_factory=dict)  # by component
    single_file: Checkpoint | None = None
    scheduler_changes: dict[str, Any] = field(default_factory=dict)  # to its configuration
    asked_prediction: str | None = None  # by this run, or by the one that trained the adapter
    trigger: str | None = None  # likewise
    quantized_from: "torch.dtype | None" = None  # as `ModelSource` has it

    @property
    def source(self) -> str:
        """The folder or the name on the Hub that `folder` belongs to."""
        return self.single_file.origin if self.single_file else self.name

    def is_in_single_file(self, component: str) -> bool:
        return self.single_file is not None and component in self.single_file.views

    @property
    def components(self) -> list[str]:
        return [name for name, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2 and entry[1]]

    def class_name(self, component: str, allowed: Collection[str] = ()) -> str:
        name = str(self.index[component][1])
        if allowed and name not in allowed:
            remedy = Phrase("give {model} a pipeline with a {}", " or ".join(allowed))
            raise UsageError(f"the {component} of {self.name} is a {name}", remedy)
        return name

    def config(self, component: str) -> dict[str, Any]:
        name = "scheduler_config.json" if component == "scheduler" else CONFIG
        config = read_json(self.folder / component / name, Phrase("give {model} a whole pipeline"))
        return config | self.scheduler_changes if component == "scheduler" else config

    def small_files(self, component: str) -> list[Path]:
        """All that a component needs but its weights. The Hub's are fetched now."""
        self.fetch_small_files([component])
        found = (path for pattern in _SMALL_FILES for path in (self.folder / component).glob(pattern))
        return [path for path in found if ".index." not in path.name and not path.name.startswith(".")]

    def fetch_small_files(self, components: Iterable[str]) -> None:
        if not Path(self.source).is_dir():
            patterns = [f"{component}/{pattern}" for component in components for pattern in _SMALL_FILES]
            fetch_snapshot(self.source, patterns, self.folder.name)

    def has_weights(self, component: str) -> bool:
        return any(path.name == CONFIG for path in self.small_files(component))

    def weights_stem(self, component: str) -> str:
        return "diffusion_pytorch_model" if self.index[component][0] == "diffusers" else "model"

    def weight_files(self, component: str) -> list[Path]:
        """The safetensors files of one variant. The Hub's are fetched now, unless some variant is in the cache."""
        if self.single_file is not None and self.is_in_single_file(component):
            return [self.single_file.path]
        stem = self.weights_stem(component)
        first = self._fetch_first(component, [form.format(stem, each) for each in _VARIANTS for form in _WEIGHTS])
        if first is None:
            cause = f"the {component} of {self.source} has no {stem}.safetensors. Tinsmith never loads pickles"
            raise UsageError(f"{cause} (.bin, .ckpt)", "load the pipeline once yourself and call save_pretrained")
        names = _shards(first) if ".index." in first.name else [first.name]
        if missing := [f"{component}/{name}" for name in names if not self._fetch_first(component, [name])]:
            raise UsageError(f"{self.source} lacks {some_of(missing)}", "restore its files, or fetch it again")
        return [self.folder / component / name for name in names]

    @contextmanager
    def reading(self, component: str) -> Iterator[None]:
        """Whatever fails in here is told as a fault of the component's files."""
        try:
            yield
        except (MemoryError, UsageError):
            raise
        except Exception as error:  # the libraries share no base class
            cause = f"cannot load the {component} of {self.name}: {first_line(error)}"
            raise UsageError(cause, "restore its files, or fetch it again") from error

    def _fetch_first(self, component: str, names: list[str]) -> Path | None:
        paths = [f"{component}/{name}" for name in names]
        with _fetching(self.source):
            return Repository(self.source, {"revision": self.folder.name}, cached_only=True).fetch_first(*paths)


def hub_has(name: str, file: str) -> bool:
    """False where the Hub does not say. It is not asked about a repository that the cache knows as a single model."""
    with suppress(Exception):  # the errors of the client's HTTP library, or a name that the Hub would not allow
        for known in (file, CONFIG):
            if isinstance(huggingface_hub.try_to_load_from_cache(name, known), str):
                return known == file
        with suppress(GatedRepoError):  # which still shows anyone the names of its files
            require_on_the_hub(name, file)
            return True
        listed = huggingface_hub.model_info(name, timeout=_TIMEOUT_SECONDS).siblings or ()
        return any(each.rfilename == file for each in listed)
    return False


def fetch_snapshot(name: str, patterns: list[str], revision: str | None) -> Path:
    """Fetch the matching files of a revision (None is the latest), and return the folder of its commit."""
    unwanted = ["*.index.*", "*/.*"]  # the indexes of shards come with their weights
    with _fetching(name):
        download: Any = huggingface_hub.snapshot_download
        return Path(download(name, revision=revision, allow_patterns=patterns, ignore_patterns=unwanted))


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        remedy: str | Phrase = "accept its terms on its page of the Hub, and then run `hf auth login`"
        raise UsageError(f"{name} is gated", remedy) from error
    except Exception as error:
        remedy = Phrase("check the name, the network and the free disk space, or give {model} a folder")
        raise UsageError(f"cannot fetch {name}: {first_line(error)}", remedy) from error


def _shards(index: Path) -> list[str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(each, str) and "/" not in each for each in names.values()):
        raise UsageError(f"{index} does not name the files beside it", "restore it from a copy")
    return sorted(set(names.values()))
