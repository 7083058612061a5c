"""Loads one component of a pipeline at a time, and of that one tensor at a time."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from diffusers.utils import logging

from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.latents import VAE
from tinsmith.diffusion.patching import patch_diffusion
from tinsmith.models import opening, streaming, wrappers
from tinsmith.models.adapters import folder as adapter_folder
from tinsmith.models.files.provenance import identify, remember
from tinsmith.models.files.stored_weights import StoredWeights, locate_keys
from tinsmith.models.streamed_loading import Blocks, Streaming

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Loader:
    """A pipeline, and how its components are to be loaded."""

    pipeline: Pipeline
    device: torch.device
    dtype: torch.dtype  # the denoiser's
    quantize: str | None = None  # None for what its adapter was trained on
    vae_dtype: str = "auto"
    text_encoder_dtype: str = "auto"
    streaming: Streaming | None = None  # of the denoiser
    encoder_streaming: Streaming | None = None  # of a text encoder that is never trained

    def dtype_of(self, component: str) -> torch.dtype:
        """Unless told otherwise, all are as the denoiser is, but for those that overflow in fp16."""
        if component == self.pipeline.denoiser:
            return self.dtype
        if (asked := self.vae_dtype if component == VAE else self.text_encoder_dtype) != "auto":
            return DTYPES[asked]
        if self.dtype != torch.float16:
            return self.dtype
        if component == VAE:
            return torch.float32 if self.pipeline.config(VAE).get("force_upcast", True) else self.dtype
        return torch.bfloat16 if self.pipeline.encoders[component].overflows_fp16 else self.dtype

    def scheme_of(self, component: str) -> str:
        """How it is quantized. A VAE is too small for that to be worth the error, and NF4 changes what a text means."""
        scheme = self._asked_scheme(component)
        return "int8" if component in self.pipeline.encoders and scheme != "none" else scheme

    def _asked_scheme(self, component: str) -> str:
        encoder, adapter = self.pipeline.encoders.get(component), self.pipeline.adapter
        if component == VAE or (encoder and not encoder.quantizable):
            return "none"
        return self.quantize or (adapter.quantize if adapter else "none")

    def load(self, component: str, dtype: torch.dtype | None = None, *, trainable: bool = False) -> Any:
        """Patched and in evaluation mode, with its adapter if it has one; `trainable` is about that.

        For the meta device no weights are read.
        """
        model = self.pipeline.empty_component(component, dtype or self.dtype_of(component))
        scheme, location = self.scheme_of(component), f"the {component} of {self.pipeline.name}"
        adapter, digest = self.pipeline.adapters.get(component), None
        if self.device.type == "meta":
            for name, layer in streaming.quantizable_weights(model, scheme, location).items():
                streaming.quantize_layer(name, layer, scheme, self.device)
        elif isinstance(model, transformers.PreTrainedModel):
            model = self._load_encoder(component, model, scheme, location)
        else:
            # Another dtype would give other codes than the adapter learnt. Further training records its own.
            quantized_from = self.pipeline.quantized_from if adapter is None or trainable else adapter.dtype
            blocks = self._fill(component, model, scheme, location, quantized_from)
            digest = blocks.fingerprint if blocks and (trainable or adapter) else None
        if self.device.type != "meta" and (trainable or adapter is not None):
            remember(
                model, known := identify(self.pipeline.name, open_stored(self.pipeline, component).paths, known=digest)
            )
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
                module._forward_pre_hooks.clear()  # a stream's hooks hold its buffers
                module._forward_hooks.clear()
            if self.device.type in ("cuda", "mps"):
                getattr(torch, self.device.type).empty_cache()

    def identity(self, component: str) -> str:
        """Equal for two components only if they compute the same. Checkpoints' fingerprints derive from it."""
        files = self.pipeline.weight_files(component)
        if (adapter := self.pipeline.adapters.get(component)) is not None:
            files += [adapter.folder / adapter_folder.CONFIG, adapter.folder / adapter_folder.WEIGHTS]
        config = sorted(item for item in self.pipeline.config(component).items() if not item[0].startswith("_"))
        digest = hashlib.sha256(repr((config, self.dtype_of(component), self._asked_scheme(component))).encode())
        for path in files:
            if path not in self._digests:
                with self.pipeline.reading(component), path.open("rb") as file:
                    self._digests[path] = hashlib.file_digest(file, "sha256").digest()
            digest.update(self._digests[path])
        return digest.hexdigest()

    @cached_property
    def _digests(self) -> dict[Path, bytes]:
        """A single file is read once for all its components."""
        return {}

    def _load_encoder(self, component: str, empty: Any, scheme: str, location: str) -> Any:
        """A multimodal one is built without its towers."""
        stored, blocks = open_stored(self.pipeline, component), None
        if wrappers.is_wrapper(config := empty.config):
            empty = streaming.empty_model(wrappers.language_class(config, towers=False), config, empty.dtype)
        if self.encoder_streaming and not self.pipeline.encoders[component].target_layers:
            blocks = self.encoder_streaming.choose(
                empty, lambda it: streaming.quantize_weights(it, scheme, location), stored.paths
            )
        return streaming.stream_model(empty, stored, self.device, scheme, location, blocks=blocks)

    def _fill(self, component: str, model: Any, scheme: str, location: str, cast: torch.dtype | None) -> Blocks | None:
        """Stream the weights into an empty model of diffusers. Those to be quantized are first `cast`, if given."""
        stored, blocks = open_stored(self.pipeline, component), None
        keys = {name: key for key, name in locate_weights(model, stored).items()}
        expected = model.state_dict()
        misfits = [name for name, key in keys.items() if stored.shapes[key] != expected[name].shape]
        streaming.check_complete(misfits, expected.keys() - keys.keys(), location)
        if self.streaming and component == self.pipeline.denoiser:
            blocks = self.streaming.choose(
                model, lambda it: streaming.quantize_weights(it, scheme, location), stored.paths
            )
        supplies = streaming.weight_supplies(model, stored, keys, self.device, scheme, location, cast)
        streaming.fill(model, supplies, self.device, blocks)
        return blocks


def silence_logging() -> None:
    """Keep the progress bars and advice of diffusers and transformers out of a command's own output."""
    opening.silence_logging()
    logging.disable_progress_bar()
    if "DIFFUSERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()


def open_stored(pipeline: Pipeline, component: str) -> StoredWeights:
    files = pipeline.weight_files(component)
    view = pipeline.single_file.views.get(component) if pipeline.single_file else None
    with pipeline.reading(component):
        return StoredWeights(files, None if view is None else lambda *_: dict(view))


def locate_weights(model: Any, stored: StoredWeights) -> dict[str, str]:
    """The model's name for each stored key that it uses. Older files have other names for some."""
    if isinstance(model, transformers.PreTrainedModel):
        return locate_keys(model, stored.shapes)
    keys, own = {key: key for key in stored.shapes}, model.state_dict()
    model._fix_state_dict_keys_on_load(keys)
    return {key: name for name, key in keys.items() if name in own}
