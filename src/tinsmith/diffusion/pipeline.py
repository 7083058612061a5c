"""Finds a pipeline's files, in a folder or on the Hub. This module is light, since every command asks it first."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith.errors import UsageError, missing_extra
from tinsmith.messages import first_line, some_of

if TYPE_CHECKING:
    from tinsmith.models.adapters.folder import SavedAdapter

INDEX = "model_index.json"
CONFIG = "config.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
LYCORIS_FILE = "lycoris.safetensors"
VAE = "vae"
FLUX_PATCH = 2  # Flux takes latents in squares of this side

_SMALL_FILES = ("*.json", "*.txt", "*.model")
_VARIANTS = ("", ".bf16", ".fp16")
_BEFORE_DIFFUSERS_0_9 = re.compile(r"0\.[0-8]\.")
_SD_LATENT_SIDE = 64


@dataclass(frozen=True)
class Family:
    """The names are those of a pipeline's components."""

    title: str
    denoiser: str
    clips: tuple[str, ...]
    t5: tuple[str, ...] = ()

    @property
    def text_encoders(self) -> tuple[str, ...]:
        return (*self.clips, *self.t5)

    @property
    def models(self) -> tuple[str, ...]:
        return (VAE, *self.text_encoders, self.denoiser)

    @property
    def components(self) -> tuple[str, ...]:
        """A pipeline may have more, such as a safety checker, which are only ever copied."""
        return (*self.models, *map(tokenizer_of, self.text_encoders), "scheduler")


SD = Family("Stable Diffusion", "unet", ("text_encoder",))
SDXL = Family("SDXL", "unet", ("text_encoder", "text_encoder_2"))
FLUX = Family("Flux", "transformer", ("text_encoder",), ("text_encoder_2",))
_FAMILIES = {"StableDiffusionPipeline": SD, "StableDiffusionXLPipeline": SDXL, "FluxPipeline": FLUX}


@dataclass(frozen=True, eq=False)
class Pipeline:
    name: str  # a folder, or a name on the Hub; of an adapter, its base's
    folder: Path  # of a Hub's pipeline, it has only the files that were asked for
    family: Family
    index: dict[str, Any]
    adapters: dict[str, "SavedAdapter"] = field(default_factory=dict)

    @property
    def adapter(self) -> "SavedAdapter | None":
        return self.adapters.get(self.family.denoiser)

    @property
    def components(self) -> list[str]:
        return [name for name, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2 and entry[1]]

    def class_name(self, component: str) -> str:
        return str(self.index[component][1])

    def config(self, component: str) -> dict[str, Any]:
        """With the corrections that diffusers' pipeline makes to the first published ones."""
        config = _read(self.folder / component / ("scheduler_config.json" if component == "scheduler" else CONFIG))
        if self.family is SD and component == "scheduler":
            return config | {"steps_offset": 1, "clip_sample": False}
        is_early = _BEFORE_DIFFUSERS_0_9.match(str(config.get("_diffusers_version")))
        if self.family is SD and component == SD.denoiser and is_early and isinstance(config.get("sample_size"), int):
            config["sample_size"] = max(config["sample_size"], _SD_LATENT_SIDE)
        return config

    def small_files(self, component: str) -> list[Path]:
        """All that a component needs but its weights. A Hub's are fetched now."""
        if component not in self.family.components:
            self.fetch_small_files([component])
        found = (path for pattern in _SMALL_FILES for path in (self.folder / component).glob(pattern))
        return [path for path in found if ".index." not in path.name and not path.name.startswith(".")]

    def has_weights(self, component: str) -> bool:
        return any(path.name == CONFIG for path in self.small_files(component))

    def weights_stem(self, component: str) -> str:
        return "diffusion_pytorch_model" if self.index[component][0] == "diffusers" else "model"

    def weight_files(self, component: str) -> list[Path]:
        """Of one variant. A Hub's are fetched now, unless some variant is in its cache already."""
        stem = f"{component}/{self.weights_stem(component)}"
        names = [name for each in _VARIANTS for name in _weights_or_their_index(stem, each)]
        name = next((each for each in names if (self.folder / each).is_file()), None)
        if (name := name or next(filter(self._has, names), None)) is None:
            raise UsageError(
                f"the {component} of {self.name} has no {Path(names[0]).name}. Tinsmith never loads pickles (.bin, "
                ".ckpt); load the pipeline once yourself and call save_pretrained"
            )
        files = [f"{component}/{shard}" for shard in _shards(self.folder / name)] if ".index." in name else [name]
        if missing := [each for each in files if not self._has(each)]:
            raise UsageError(f"{self.name} lacks {some_of(missing)}; restore its files, or fetch it again")
        return [self.folder / each for each in files]

    def fetch_small_files(self, components: Iterable[str]) -> None:
        if not Path(self.name).is_dir():
            from tinsmith.diffusion import hub

            patterns = [f"{component}/{pattern}" for component in components for pattern in _SMALL_FILES]
            hub.fetch_small(self.name, patterns, commit=self.folder.name)

    def _has(self, file: str) -> bool:
        if (is_here := (self.folder / file).is_file()) or Path(self.name).is_dir():
            return is_here
        from tinsmith.diffusion import hub

        return hub.fetch_file(self.name, file, commit=self.folder.name)


def tokenizer_of(encoder: str) -> str:
    return encoder.replace("text_encoder", "tokenizer")


def is_pipeline(name: str) -> bool:
    """Whether a `--model` is a diffusion pipeline, or an adapter or a run or a checkpoint of one."""
    if (folder := own_folder(name)) is not None:
        with suppress(UsageError, LookupError, TypeError, RecursionError):
            if is_pipeline(_read(folder / "checkpoint.json")["options"]["model"]):
                return True
        return any(os.path.isfile(folder / marker) for marker in (INDEX, LORA_FILE, LYCORIS_FILE))  # noqa: PTH113
    if not _could_be_on_the_hub(name):
        return False
    from tinsmith.diffusion import hub

    return hub.is_cached(name, INDEX) or (not hub.is_cached(name, CONFIG) and hub.lists(name, INDEX))


def why_no_pipeline(name: str) -> tuple[str, str]:
    """The cause and the remedy, where the rest of a command calls for a pipeline and `--model` is none."""
    if os.path.isfile(name):  # noqa: PTH113
        return f"{name} is a single file", "make it a pipeline with diffusers' from_single_file and save_pretrained"
    if _could_be_on_the_hub(name):
        return f"the Hub shows no {INDEX} in {name}", "check the name and the network"
    return f"{name} is no diffusion pipeline", f"give --model a Hub name or a folder with a {INDEX}"


def open_pipeline(name: str, base: str | None = None) -> Pipeline:
    """Reads the small files. An adapter stands for its base, or for `base`, with the adapter on it."""
    from tinsmith.diffusion import hub
    from tinsmith.models.adapters.folder import find_adapter

    require_libraries()
    own = own_folder(name)
    adapter = None if own is None or (own / INDEX).is_file() else find_adapter(str(own), base)
    if adapter is not None:
        name, own = adapter.base, own_folder(adapter.base)
    elif own is not None and not (own / INDEX).is_file():
        raise UsageError(f"{name} has no {INDEX}, nor an adapter that names its base; give --model a whole pipeline")
    folder = own or hub.fetch_small(name, [INDEX])
    index = _read(folder / INDEX)
    if (family := _FAMILIES.get(str(index.get("_class_name")))) is None:
        raise UsageError(
            f"{name} is a {index.get('_class_name')}; give --model a text-to-image pipeline of Stable Diffusion 1 or "
            f"2, SDXL or Flux ({', '.join(_FAMILIES)})"
        )
    pipeline = Pipeline(name if own is None else str(own), folder, family, index)
    if missing := set(family.components) - set(pipeline.components):
        raise UsageError(f"{folder / INDEX} lists no {' and no '.join(sorted(missing))}; give --model a whole pipeline")
    if odd := [each for each in pipeline.components if not each.isidentifier()]:
        raise UsageError(f"{folder / INDEX} lists {odd[0]!r}, which is no component's name; restore it from a copy")
    pipeline.fetch_small_files(family.components)
    if adapter is not None:
        found = {each: find_adapter(str(adapter.folder / each), base) for each in family.clips}
        pipeline.adapters.update({family.denoiser: adapter} | {each: one for each, one in found.items() if one})
    return pipeline


def require_libraries() -> None:
    from importlib.util import find_spec

    for module, package in (("diffusers", "diffusers"), ("PIL", "pillow")):
        if find_spec(module) is None:
            raise missing_extra("a diffusion model", package, "diffusion")


def own_folder(name: str) -> Path | None:
    # Unlike pathlib's, these functions raise neither for an unknown user nor for a folder that cannot be searched.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    return next((each for each in (path / "final", path) if name and os.path.isdir(each)), None)  # noqa: PTH112


def _could_be_on_the_hub(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith((".", "/", "~")) and not os.path.lexists(name)


def _weights_or_their_index(stem: str, variant: str) -> tuple[str, str]:
    return f"{stem}{variant}.safetensors", f"{stem}.safetensors.index{variant}.json"


def _shards(index: Path) -> list[str]:
    names = _read(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(each, str) and "/" not in each for each in names.values()):
        raise UsageError(f"{index} does not name the files beside it; restore it from a copy")
    return sorted(set(names.values()))


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({first_line(error)}); give --model a whole pipeline") from None
