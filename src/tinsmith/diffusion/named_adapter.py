"""A run's adapters as one file for ComfyUI and Draw Things: the denoiser's and the text encoders' together."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tinsmith.diffusion import components, metadata
from tinsmith.diffusion.components import Loader, locate_weights
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.errors import UsageError
from tinsmith.export.destination import writing
from tinsmith.messages import some_of
from tinsmith.models.adapters.folder import check_base
from tinsmith.models.adapters.injection import ADAPTER_NAME, adapter_tensors, fit_names, read_adapter
from tinsmith.models.files.provenance import fingerprint
from tinsmith.models.files.tensor_files import save_tensors

_LORA_A, _LORA_B, _MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"


def save_named_adapter(models: Mapping[str, Any], pipeline: Pipeline, path: Path, title: str) -> None:
    """`models` are the components that have an adapter, by name."""
    tensors = _converted(models, {name: adapter_tensors(model) for name, model in models.items()}, pipeline)
    save_tensors(tensors, path, _metadata(models, pipeline, title))


def export_named_adapter(pipeline: Pipeline, out: Path) -> None:
    """The same file, of the pipeline's saved adapters. Only DoRA needs the weights under them."""
    loader = Loader(pipeline, torch.device("meta"), torch.float32, "none")
    models, saved = {name: loader.load(name) for name in pipeline.adapters}, {}
    for name, adapter in pipeline.adapters.items():
        config, saved[name] = fit_names(models[name], *read_adapter(adapter))
        if others := [key for key in saved[name] if not _split(key)]:
            cause = f"the adapter in {adapter.folder} has more than LoRA's or LoKr's matrices ({some_of(others)})"
            raise UsageError(cause, "export the merged model")
        if getattr(config, "use_dora", False) and adapter.fingerprint is not None:
            check_base(adapter, fingerprint(pipeline.weight_files(name)))
    tensors = _converted(models, saved, pipeline)
    with writing(out, sum(each.nbytes for each in tensors.values()), is_folder=False) as path:
        save_tensors(tensors, path, _metadata(models, pipeline, out.stem))


def _metadata(models: Mapping[str, Any], pipeline: Pipeline, title: str) -> dict[str, str]:
    return metadata.of_adapter(pipeline, title, models[pipeline.denoiser].peft_config[ADAPTER_NAME])


@torch.no_grad()
def _converted(models: Mapping[str, Any], saved: dict[str, dict[str, Tensor]], pipeline: Pipeline) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for name, model in models.items():
        layers: dict[str, dict[str, Tensor]] = {}
        for key, tensor in saved[name].items():
            if found := _split(key):
                layers.setdefault(found[0], {})[found[1]] = tensor.detach().cpu()
        scales = {path: model.get_submodule(path).scaling[ADAPTER_NAME] for path in layers}
        gains = dict(_dora_scales(pipeline, name, layers, scales))
        for path, matrices in layers.items():
            stem = _stem(pipeline, name, path)
            own = _matrices(matrices, scales[path], kohya=pipeline.denoiser == "unet")
            own |= {"dora_scale": gains[path]} if path in gains else {}
            result |= {f"{stem}.{ending}": tensor.contiguous() for ending, tensor in own.items()}
    return result


def _split(key: str) -> tuple[str, str] | None:
    """The layer's path, and which of its matrices this is."""
    path, _, last = key.rpartition(".")
    if last.startswith("lokr_"):
        return path, last
    return next(((key[: -len(end) - 1], end) for end in (_LORA_A, _LORA_B, _MAGNITUDE) if key.endswith(end)), None)


def _stem(pipeline: Pipeline, component: str, path: str) -> str:
    """A UNet's file has kohya's names. Those of diffusers are the ones that ComfyUI knows for every transformer."""
    prefix = pipeline.encoders[component].lora_prefix if component in pipeline.encoders else ""
    path = prefix + path.removeprefix(prefix)
    if pipeline.denoiser != "unet":
        return f"{component}.{path}"
    numbers = {name: str(n) if len(pipeline.encoders) > 1 else "" for n, name in enumerate(pipeline.encoders, 1)}
    owner = f"te{numbers[component]}" if component in numbers else component
    return f"lora_{owner}_{path.replace('.', '_')}"


def _matrices(matrices: dict[str, Tensor], scale: float, *, kohya: bool) -> dict[str, Tensor]:
    """Only for kohya's LoRA do all readers apply an alpha in the same way. Elsewhere the scale goes into a matrix."""
    if _LORA_A not in matrices:
        first = "lokr_w1" if "lokr_w1" in matrices else "lokr_w1_a"
        return matrices | {first: _times(matrices[first], scale)}
    down, up = matrices[_LORA_A], matrices[_LORA_B]
    if kohya:
        return {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(scale * len(down), device="cpu")}
    return {_LORA_A: down, _LORA_B: _times(up, scale)}


def _times(matrix: Tensor, scale: float) -> Tensor:
    """In fp32, unless its own dtype loses nothing."""
    wide = matrix.float() * scale
    return narrow if torch.equal((narrow := wide.to(matrix.dtype)).float(), wide) else wide


def _dora_scales(
    pipeline: Pipeline, component: str, layers: dict[str, dict[str, Tensor]], scales: dict[str, float]
) -> Iterator[tuple[str, Tensor]]:
    """DoRA divides a row by its norm after the update, and ComfyUI by its norm before. These make up for that."""
    if not (adapted := {path: each for path, each in layers.items() if _MAGNITUDE in each}):
        return
    # Through its module: a benchmark replaces it for a while, and this one may first be imported just then.
    stored, empty = components.open_stored(pipeline, component), pipeline.empty_component(component, torch.float32)
    keys = {name: key for key, name in locate_weights(empty, stored).items()}
    layout = pipeline.layouts().get(component)
    turns = {part.name: part.rule.turn for parts in (layout.parts(empty) if layout else {}).values() for part in parts}
    for path, matrices in adapted.items():
        weight = stored.read(keys[f"{path}.weight"]).float()
        down, up = (matrices[each].flatten(1).float() for each in (_LORA_A, _LORA_B))
        before, after = weight.flatten(1), torch.addmm(weight.flatten(1), up, down, alpha=scales[path])
        ratios = (before.norm(dim=1) + torch.finfo().eps) / after.norm(dim=1).clamp(min=torch.finfo().tiny)
        gains = matrices[_MAGNITUDE].flatten().float() * ratios
        turn = turns.get(f"{path}.weight")  # ComfyUI puts the update's rows into its own order, but not these
        yield path, (turn(gains) if turn else gains).view(-1, *[1] * (weight.dim() - 1))
