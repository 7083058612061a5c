"""Z-Image: a flow-matching transformer with one stream for the image and Qwen3's states. Its time runs backward."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_z_image as source
from torch import Tensor

from tinsmith import ops
from tinsmith.diffusion import blocks, layouts
from tinsmith.diffusion.families.base import Conditioning, FusedParts, Guidance, Pipeline
from tinsmith.diffusion.latents import Autoencoder, Geometry
from tinsmith.diffusion.schedules import TIMESTEPS, FlowMatching
from tinsmith.diffusion.text import Qwen3, Tensors
from tinsmith.errors import Phrase, UsageError
from tinsmith.models.files.stored_tensor import StoredTensor

_PATCH = 2
_TURBO_SHIFT = 3.0  # of its scheduler, which is all that tells Z-Image-Turbo from Z-Image


class PenultimateQwen3(Qwen3):
    thinks, pads = True, False

    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        return {"states": self.hidden_states(model, tokens)[-2]}


class MeanAutoencoder(Autoencoder):
    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = super().encode(vae, pixels)
        return mean, deviation.zero_()


def _process(
    self: Any,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    freqs_cis: Tensor | None = None,
) -> Any:
    """diffusers' processor has its RoPE in a local function, which no global name can replace."""

    def heads(projection: Any, norm: Any = None, turns: Tensor | None = None) -> Tensor:
        x: Tensor = projection(hidden_states).unflatten(-1, (attn.heads, -1))
        x = x if norm is None else norm(x)
        return x if turns is None else blocks.complex_rope(x, turns)

    query, key = heads(attn.to_q, attn.norm_q, freqs_cis), heads(attn.to_k, attn.norm_k, freqs_cis)
    mask = attention_mask[:, None, None] if attention_mask is not None and attention_mask.dim() == 2 else attention_mask
    routing = {"backend": self._attention_backend, "parallel_config": self._parallel_config}
    output = dispatch_attention_fn(query, key, heads(attn.to_v), mask, **routing).flatten(2).to(query.dtype)
    for layer in attn.to_out:
        output = layer(output)
    return output


def _swiglu(_: Any) -> dict[str, Any]:
    return {"_forward_silu_gating": staticmethod(ops.glu)}


def _any_weights(_: Any) -> dict[str, Any]:
    """diffusers asks the first weight for its dtype, which a quantized one does not tell."""

    def forward(self: Any, t: Tensor) -> Any:
        return self.mlp(self.timestep_embedding(t, self.frequency_embedding_size).to(self.mlp[0].bias.dtype))

    return {"forward": forward}


class ZImage(Pipeline):
    title = "Z-Image"
    pipeline_classes = ("ZImagePipeline",)
    denoiser, denoiser_class = "transformer", "ZImageTransformer2DModel"
    text_encoders = (PenultimateQwen3,)
    autoencoder, latent_side = MeanAutoencoder(), 128
    schedule = FlowMatching(_PATCH)
    default_guidance = 5.0
    target_layers = (*Pipeline.target_layers, "w1", "w2", "w3")
    fused_parts = FusedParts(
        source,
        {"ZSingleStreamAttnProcessor.__call__": _process},
        {source.FeedForward: _swiglu, source.TimestepEmbedder: _any_weights},
    )
    layout = layouts.Z_IMAGE

    def predict(self, model: Any, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        frames, time = list(latents.unsqueeze(2)), (TIMESTEPS - timesteps) / TIMESTEPS
        return -torch.stack(model(frames, time, list(given.text["states"])).sample).squeeze(2)

    def guidance(self, scale: float | None, negative_prompt: str | None) -> Guidance:
        """As in its pipeline, the scale counts from 0."""
        if scale is None:
            scale = 0.0 if self.config("scheduler").get("shift") == _TURBO_SHIFT else self.default_guidance
        if negative_prompt is not None and not scale:
            raise UsageError(Phrase("{negative_prompt} needs a {guidance} above 0"), "leave it out")
        return super().guidance(1 + scale, negative_prompt)

    def geometry(self) -> Geometry:
        geometry = super().geometry()
        return replace(geometry, multiple=_PATCH * geometry.scale)  # the denoiser cuts its own patches

    @classmethod
    def origin(cls, tensors: Mapping[str, StoredTensor]) -> str | None:
        return "Tongyi-MAI/Z-Image" if tensors.keys() >= {"cap_pad_token", "layers.0.attention.qkv.weight"} else None


FAMILY = ZImage
