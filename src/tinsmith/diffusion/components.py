"""Loads one component of a pipeline at a time, and of that one tensor at a time."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import transformers
from diffusers.utils import logging
from torch import nn

from tinsmith.diffusion.patching import patch_diffusion
from tinsmith.diffusion.pipeline import VAE, Pipeline
from tinsmith.errors import UsageError
from tinsmith.messages import first_line
from tinsmith.models import opening, streaming
from tinsmith.models.adapters import folder as adapter_folder
from tinsmith.models.files.provenance import identify, remember
from tinsmith.models.files.stored_weights import StoredWeights, locate_keys

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CLASSES = {
    VAE: ("AutoencoderKL",),
    "unet": ("UNet2DConditionModel",),
    "transformer": ("FluxTransformer2DModel",),
    "text_encoder": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "text_encoder_2": ("CLIPTextModelWithProjection", "T5EncoderModel"),
}


@dataclass(frozen=True)
class Loader:
    """A pipeline, and how its components are to be held."""

    pipeline: Pipeline
    device: torch.device
    dtype: torch.dtype  # the denoiser's
    quantize: str | None = None  # None for what its adapter was trained on
    vae_dtype: str = "auto"
    text_encoder_dtype: str = "auto"

    def dtype_of(self, component: str) -> torch.dtype:
        """Unless told otherwise, all are as the denoiser is, but for the two that overflow in fp16."""
        family = self.pipeline.family
        if component == family.denoiser:
            return self.dtype
        if (asked := self.vae_dtype if component == VAE else self.text_encoder_dtype) != "auto":
            return DTYPES[asked]
        if self.dtype == torch.float16 and component in family.t5:
            return torch.bfloat16
        if self.dtype == torch.float16 and component == VAE and self.pipeline.config(VAE).get("force_upcast", True):
            return torch.float32
        return self.dtype

    def scheme_of(self, component: str) -> str:
        """The VAE and CLIP are too small to be worth their loss."""
        family, adapter = self.pipeline.family, self.pipeline.adapter
        if component not in (family.denoiser, *family.t5):
            return "none"
        return self.quantize or (adapter.quantize if adapter else "none")

    def load(self, component: str, dtype: torch.dtype | None = None, *, trainable: bool = False) -> Any:
        """Patched and in evaluation mode, with its adapter if it has one; `trainable` is about that.

        For the meta device no weights are read.
        """
        model = empty_component(self.pipeline, component, dtype or self.dtype_of(component))
        scheme, location = self.scheme_of(component), f"the {component} of {self.pipeline.name}"
        adapter = self.pipeline.adapters.get(component)
        if self.device.type == "meta":
            for name, layer in streaming.quantizable_weights(model, scheme, location).items():
                streaming.quantize_layer(name, layer, scheme, self.device)
        elif isinstance(model, transformers.PreTrainedModel):
            model = streaming.stream_model(model, open_stored(self.pipeline, component), self.device, scheme, location)
        else:
            # Another dtype would give other codes than the adapter learnt. Further training records its own.
            quantized_from = None if adapter is None or trainable else adapter.dtype
            _fill(model, open_stored(self.pipeline, component), self.device, scheme, location, quantized_from)
        if self.device.type != "meta" and (trainable or adapter is not None):
            remember(model, known := identify(self.pipeline.name, open_stored(self.pipeline, component)))
            if adapter is not None:
                adapter_folder.check_base(adapter, known.fingerprint)
        if adapter is not None:
            from tinsmith.models.adapters.injection import load_adapter  # peft takes seconds to import

            load_adapter(model, adapter, trainable=trainable)
        patch_diffusion(model)
        return model.eval()

    @contextmanager
    def borrowed(self, component: str, dtype: torch.dtype | None = None) -> Iterator[Any]:
        """The component, without gradients. Afterwards its memory is free, whoever still holds its name."""
        model = self.load(component, dtype)
        try:
            with torch.no_grad():
                yield model
        finally:
            for module in list(model.modules()):
                module._parameters.clear()
                module._buffers.clear()
            if self.device.type in ("cuda", "mps"):
                getattr(torch, self.device.type).empty_cache()

    def identity(self, component: str) -> str:
        """Equal for two components only if they compute the same."""
        files = self.pipeline.weight_files(component)
        if (adapter := self.pipeline.adapters.get(component)) is not None:
            files += [adapter.folder / adapter_folder.CONFIG, adapter.folder / adapter_folder.WEIGHTS]
        config = sorted(item for item in self.pipeline.config(component).items() if not item[0].startswith("_"))
        digest = hashlib.sha256(repr((config, self.dtype_of(component), self.scheme_of(component))).encode())
        for path in files:
            with reading(self.pipeline, component), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def silence_logging() -> None:
    opening.silence_logging()
    logging.disable_progress_bar()
    if "DIFFUSERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()


def empty_component(pipeline: Pipeline, component: str, dtype: torch.dtype) -> Any:
    """On the meta device."""
    kind, config = component_class(pipeline, component), pipeline.config(component)
    if config.get("quantization_config"):
        raise UsageError(f"the {component} of {pipeline.name} is quantized; give --model the 16- or 32-bit original")
    with reading(pipeline, component):
        if issubclass(kind, transformers.PreTrainedModel):
            return streaming.empty_model(kind, kind.config_class.from_dict(config), dtype)
        with torch.device("meta"):
            return nn.Module.to(kind.from_config(config), dtype)  # diffusers' own `to` warns of every cast


def component_class(pipeline: Pipeline, component: str) -> Any:
    if (name := pipeline.class_name(component)) not in _CLASSES[component]:
        wanted = " or ".join(_CLASSES[component])
        raise UsageError(f"the {component} of {pipeline.name} is a {name}; give --model a pipeline with a {wanted}")
    return getattr(transformers if component.startswith("text") else diffusers, name)


def open_stored(pipeline: Pipeline, component: str) -> StoredWeights:
    files = pipeline.weight_files(component)
    with reading(pipeline, component):
        return StoredWeights(files)


def locate_weights(model: Any, stored: StoredWeights) -> dict[str, str]:
    """The model's name for each stored key that it uses. Older files have other names for some."""
    if isinstance(model, transformers.PreTrainedModel):
        return locate_keys(model, stored.shapes)
    keys, own = {key: key for key in stored.shapes}, model.state_dict()
    model._fix_state_dict_keys_on_load(keys)
    return {key: name for name, key in keys.items() if name in own}


@contextmanager
def reading(pipeline: Pipeline, component: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, UsageError):
        raise
    except Exception as error:  # the libraries share no base class
        raise UsageError(
            f"cannot load the {component} of {pipeline.name}: {first_line(error)}. Restore its files, or fetch it again"
        ) from error


def _fill(
    model: Any,
    stored: StoredWeights,
    device: torch.device,
    scheme: str,
    location: str,
    quantized_from: torch.dtype | None,
) -> None:
    keys = {name: key for key, name in locate_weights(model, stored).items()}
    expected = model.state_dict()
    misfits = [name for name, key in keys.items() if stored.shapes[key] != expected[name].shape]
    streaming.check_complete(misfits, expected.keys() - keys.keys(), location)
    packable = streaming.quantizable_weights(model, scheme, location)
    for name, key in keys.items():
        dtype = expected[name].dtype
        read_as = quantized_from if quantized_from and name in packable else dtype
        streaming.assign(model, [name], stored.read(key).to(read_as).to(device))
        if name in packable:
            streaming.quantize_layer(name, packable[name], scheme, device)
            nn.Module.to(packable[name], dtype)
