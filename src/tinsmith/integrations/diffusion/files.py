"""Finds a pipeline's files, in a folder or on the Hub. This module is light, since every command asks it first."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinsmith.errors import UsageError, missing_extra
from tinsmith.integrations.messages import first_line

if TYPE_CHECKING:
    from tinsmith.integrations.adapter_folder import SavedAdapter

INDEX = "model_index.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
LYCORIS_FILE = "lycoris.safetensors"
VAE = "vae"
SMALL_FILES = ("*.json", "*.txt", "*.model")

_HUB_TIMEOUT_SECONDS = 10
_VARIANTS = ("", ".bf16", ".fp16")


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


SD = Family("Stable Diffusion", "unet", ("text_encoder",))
SDXL = Family("SDXL", "unet", ("text_encoder", "text_encoder_2"))
FLUX = Family("Flux", "transformer", ("text_encoder",), ("text_encoder_2",))
_FAMILIES = {"StableDiffusionPipeline": SD, "StableDiffusionXLPipeline": SDXL, "FluxPipeline": FLUX}


@dataclass(frozen=True, eq=False)
class Pipeline:
    name: str  # a folder, or a name on the Hub; of an adapter, its base's
    folder: Path  # which has the small files, but of a Hub's pipeline only those weights that were asked for
    family: Family
    index: dict[str, Any]
    adapters: dict[str, "SavedAdapter"] = field(default_factory=dict)

    @property
    def adapter(self) -> "SavedAdapter | None":
        return self.adapters.get(self.family.denoiser)

    @property
    def components(self) -> list[str]:
        return [name for name, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2 and entry[1]]

    @property
    def models(self) -> list[str]:
        """The components that have weights."""
        return [name for name in self.components if (self.folder / name / "config.json").is_file()]

    def class_name(self, component: str) -> str:
        return str(self.index[component][1])

    def config(self, component: str) -> dict[str, Any]:
        return _read(self.folder / component / ("scheduler_config.json" if component == "scheduler" else "config.json"))

    def weights_stem(self, component: str) -> str:
        return "diffusion_pytorch_model" if self.index[component][0] == "diffusers" else "model"

    def weight_files(self, component: str) -> list[Path]:
        """A Hub's are fetched now."""
        for variant in _VARIANTS:
            stem = f"{component}/{self.weights_stem(component)}{variant}"
            patterns = [f"{stem}.safetensors", f"{stem}-?????-of-?????.safetensors"]
            if not (Path(self.name).is_dir() or (self.folder / patterns[0]).is_file()):
                _fetch(self.name, patterns, revision=self.folder.name)
            if found := sorted(path for pattern in patterns for path in self.folder.glob(pattern)):
                return found
        raise UsageError(
            f"the {component} of {self.name} has no .safetensors file. Tinsmith never loads pickles (.bin, .ckpt); "
            "load the pipeline once yourself and call save_pretrained"
        )


def is_pipeline(name: str) -> bool:
    """Whether a `--model` is a diffusion pipeline, or an adapter or a run of one."""
    if (folder := own_folder(name)) is not None:
        return any(os.path.isfile(folder / marker) for marker in (INDEX, LORA_FILE, LYCORIS_FILE))  # noqa: PTH113
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or os.path.lexists(name):
        return False
    import huggingface_hub

    try:
        for marker in (INDEX, "config.json"):
            if isinstance(huggingface_hub.try_to_load_from_cache(name, marker), str):
                return marker == INDEX
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, INDEX), timeout=_HUB_TIMEOUT_SECONDS)
    except Exception:  # whatever is wrong with the name, the loader of language models finds it too, and explains it
        return False
    return True


def open_pipeline(name: str) -> Pipeline:
    """Reads the small files. An adapter stands for its base with the adapter on it."""
    from tinsmith.integrations.adapter_folder import find_adapter

    require_libraries()
    own = own_folder(name)
    adapter = None if own is None or (own / INDEX).is_file() else find_adapter(str(own))
    if adapter is not None:
        name, own = adapter.base, own_folder(adapter.base)
    elif own is not None and not (own / INDEX).is_file():
        raise UsageError(f"{name} has no {INDEX}, nor an adapter that names its base; give --model a whole pipeline")
    folder = own or _fetch(name, [INDEX, *(f"*/{pattern}" for pattern in SMALL_FILES)])
    index = _read(folder / INDEX)
    if (family := _FAMILIES.get(str(index.get("_class_name")))) is None:
        raise UsageError(
            f"{name} is a {index.get('_class_name')}; give --model a text-to-image pipeline of Stable Diffusion 1 or "
            f"2, SDXL or Flux ({', '.join(_FAMILIES)})"
        )
    pipeline = Pipeline(name if own is None else str(own), folder, family, index)
    if missing := {family.denoiser, VAE, "scheduler", *family.text_encoders} - set(pipeline.components):
        raise UsageError(f"{folder / INDEX} lists no {' and no '.join(sorted(missing))}; give --model a whole pipeline")
    if odd := [each for each in pipeline.components if not each.isidentifier()]:
        raise UsageError(f"{folder / INDEX} lists {odd[0]!r}, which is no component's name; restore it from a copy")
    if adapter is not None:
        found = {each: find_adapter(str(adapter.folder / each)) for each in family.clips}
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


def _fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    import huggingface_hub

    try:
        return Path(str(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)))
    except Exception as error:  # the errors are those of an HTTP library, which differs between versions of the client
        raise UsageError(
            f"cannot fetch {name}: {first_line(error)}. Check the name and the network (a gated model needs "
            "`hf auth login`), or give --model a folder"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({first_line(error)}); give --model a whole pipeline") from None
