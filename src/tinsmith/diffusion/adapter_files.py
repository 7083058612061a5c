"""Writes a pipeline's adapters for each library that loads some: peft, and diffusers or LyCORIS.

In the files of the last two, alpha / rank is multiplied into the weights. Their readers disagree on where to find that
scale, and all take 1 when they find none.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from tinsmith.diffusion.components import Loader
from tinsmith.diffusion.pipeline import LORA_FILE, LYCORIS_FILE, RECORD, RECORD_FORMAT
from tinsmith.models.adapters.injection import ADAPTER_NAME, adapter_tensors, save_adapter
from tinsmith.models.files.folders import write_json


def save_adapters(models: Mapping[str, Any], loader: Loader, folder: Path) -> None:
    """The denoiser's goes into `folder`, and a text encoder's into a folder of its name within that."""
    pipeline, lora = loader.pipeline, dict[str, Tensor]()
    for name, model in models.items():
        own = folder if name == pipeline.denoiser else folder / name
        own.mkdir(exist_ok=True)
        save_adapter(model, own, pipeline.name, loader.scheme_of(name), loader.dtype_of(name))
        config = model.peft_config[ADAPTER_NAME]
        if config.peft_type == "LOKR":
            _save(dict(_for_lycoris(model, config)), own / LYCORIS_FILE)
        else:
            prefix = "" if own == folder else pipeline.encoders[name].lora_prefix
            for key, tensor in _scaled(model, ".lora_B.weight", config.lora_alpha / config.r):
                # transformers, which loads a text encoder's, finds DoRA's magnitudes only under their whole name.
                ending = ".weight" if own != folder and key.endswith("magnitude_vector") else ""
                lora[f"{name}.{prefix}{key.removeprefix(prefix)}{ending}"] = tensor
    if lora:
        _save(lora, folder / LORA_FILE)
    record = {"format": RECORD_FORMAT, "prediction": pipeline.asked_prediction, "trigger": pipeline.trigger}
    write_json(folder / RECORD, record)


def _for_lycoris(model: Any, config: Any) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in _scaled(model, ".lokr_w1", config.alpha / config.r):
        path, _, matrix = key.rpartition(".")
        name, layer = f"lycoris_{path.replace('.', '_')}", model.get_submodule(path)
        sides = zip(layer.lokr_w1[ADAPTER_NAME].shape, layer.get_base_layer().weight.shape, strict=False)
        # Unlike peft's, LyCORIS's lokr_w1 is never the larger. A layer so narrow gets its whole change instead.
        if all(first * first <= whole for first, whole in sides):
            yield f"{name}.{matrix}", tensor
            yield f"{name}.alpha", torch.tensor(float(config.r), device="cpu")
        elif matrix == "lokr_w1":
            yield f"{name}.diff", layer.get_delta_weight(ADAPTER_NAME).detach().cpu()


def _scaled(model: Any, ending: str, scale: float) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in adapter_tensors(model).items():
        yield key, (tensor.cpu().float() * scale).to(tensor.dtype) if key.endswith(ending) else tensor.cpu()


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, metadata={"format": "pt"})
