"""FLUX.2 klein: a flow-matching transformer over normalised patches of latents, which reads three layers of Qwen3."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as source
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor
from torch.nn import functional

from tinsmith import ops
from tinsmith.diffusion import blocks, layouts
from tinsmith.diffusion.families.base import Conditioning, FusedParts, Guidance, Pipeline
from tinsmith.diffusion.families.flux import JOINT_LAYERS, fp32_angles, rope
from tinsmith.diffusion.latents import Autoencoder
from tinsmith.diffusion.schedules import TIMESTEPS, FlowMatching
from tinsmith.diffusion.text import Qwen3, Tensors
from tinsmith.models.files.stored_tensor import StoredTensor

_READ_LAYERS = (9, 18, 27)
_PATCH = 2
_SIZES_BY_WIDTH = {3072: "4B", 4096: "9B"}


class LayeredQwen3(Qwen3):
    """The denoiser reads the states of the padding too."""

    inputs = ("input_ids", "attention_mask")

    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        states = self.hidden_states(model, tokens)
        return {"states": torch.cat([states[layer] for layer in _READ_LAYERS], -1)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"states": (self.max_length(), len(_READ_LAYERS) * self.config.hidden_size)}


class PatchAutoencoder(Autoencoder):
    """A latent is a patch of the VAE's own, and has its channels normalised by the VAE's running statistics."""

    classes = ("AutoencoderKLFlux2",)

    def latent_size(self, config: Any) -> tuple[int, int]:
        channels, scale = super().latent_size(config)
        return channels * _PATCH**2, scale * _PATCH

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents = functional.pixel_unshuffle(vae.encode(pixels).latent_dist.mean.float().cpu(), _PATCH)
        mean, deviation = self._statistics(vae)
        return (latents - mean) / deviation, torch.zeros_like(latents)

    def decode(self, vae: Any, latents: Tensor) -> Any:
        mean, deviation = self._statistics(vae)
        return self.decode_in_tiles(vae, functional.pixel_shuffle(latents * deviation + mean, _PATCH))

    def _statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        mean, variance = (each.float().cpu().view(-1, 1, 1) for each in (vae.bn.running_mean, vae.bn.running_var))
        return mean, (variance + vae.config.batch_norm_eps).sqrt()


class Schedule(FlowMatching):
    def sampling_mu(self, config: Any, steps: int, latent_shape: tuple[int, ...]) -> float:
        return compute_empirical_mu(latent_shape[-2] * latent_shape[-1], steps)


def _swiglu(_: Any) -> dict[str, Any]:
    return {"forward": lambda _, x: ops.glu(*x.chunk(2, -1))}


def _double_block(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb_mod_img: Tensor,
        temb_mod_txt: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: Any = None,
    ) -> Any:
        x, text, angles = hidden_states, encoder_hidden_states, image_rotary_emb
        if not blocks.is_plain(x, joint_attention_kwargs, temb_mod_img.dim() > 2):
            return own(self, x, text, temb_mod_img, temb_mod_txt, angles, joint_attention_kwargs)
        return blocks.two_streams(
            blocks.Stream(text, temb_mod_txt, self.norm1_context, self.norm2_context, self.ff_context),
            blocks.Stream(x, temb_mod_img, self.norm1, self.norm2, self.ff),
            lambda *inputs: self.attn(*inputs, image_rotary_emb=angles),
        )

    return {"forward": forward}


def _single_block(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        temb_mod: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        x, text, angles = hidden_states, encoder_hidden_states, image_rotary_emb
        if not blocks.is_plain(x, text, joint_attention_kwargs, args, kwargs):
            return own(self, x, text, temb_mod, angles, joint_attention_kwargs, *args, **kwargs)
        ((shift, scale, gate),) = source.Flux2Modulation.split(temb_mod, 1)
        update = self.attn(blocks.modulated(self.norm, x, shift, scale), image_rotary_emb=angles)
        return blocks.gated_sum(x, gate, update)

    return {"forward": forward}


class Flux2Klein(Pipeline):
    title = "FLUX.2 klein"
    pipeline_classes = ("Flux2KleinPipeline",)
    denoiser, denoiser_class = "transformer", "Flux2Transformer2DModel"
    text_encoders = (LayeredQwen3,)
    autoencoder, latent_side = PatchAutoencoder(), 64
    schedule = Schedule(patch_size=1)
    default_guidance = 4.0
    target_layers = (*Pipeline.target_layers, *JOINT_LAYERS, "linear_in", "linear_out", "to_qkv_mlp_proj", "to_out")
    fused_parts = FusedParts(
        source,
        {"apply_rotary_emb": rope},
        {
            source.Flux2PosEmbed: fp32_angles,
            source.Flux2SwiGLU: _swiglu,
            source.Flux2TransformerBlock: _double_block,
            source.Flux2SingleTransformerBlock: _single_block,
        },
    )
    layout = layouts.FLUX2

    def predict(self, model: Any, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        sides = (1, *latents.shape[2:], given.text["states"].shape[1])
        zero, rows, columns, tokens = (torch.arange(side, device=latents.device).float() for side in sides)
        prediction = model(
            hidden_states=latents.flatten(2).transpose(1, 2).contiguous(),
            encoder_hidden_states=given.text["states"],
            timestep=timesteps / TIMESTEPS,
            img_ids=torch.cartesian_prod(zero, rows, columns, zero),
            txt_ids=torch.cartesian_prod(zero, zero, zero, tokens),
        ).sample
        return prediction.transpose(1, 2).reshape(latents.shape)

    def guidance(self, scale: float | None, negative_prompt: str | None) -> Guidance:
        is_unasked = scale is None and self.index.get("is_distilled")
        return super().guidance(1.0 if is_unasked else scale, negative_prompt)

    @classmethod
    def origin(cls, tensors: Mapping[str, StoredTensor]) -> str | None:
        modulation = tensors.get("single_stream_modulation.lin.weight")
        size = None if modulation is None else _SIZES_BY_WIDTH.get(modulation.shape[-1])
        return size and f"black-forest-labs/FLUX.2-klein-base-{size}"

    def known_as(self) -> tuple[str, str]:
        return "flux-2-klein", "flux2_klein"


FAMILY = Flux2Klein
