"""FLUX.1: a flow-matching transformer over patches of latents, which reads T5's states and CLIP's pooled output."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.transformers import transformer_flux as source
from torch import Tensor
from torch.nn import functional

from tinsmith.diffusion import blocks, layouts
from tinsmith.diffusion.families.base import Conditioning, FusedParts, Guidance, Pipeline
from tinsmith.diffusion.latents import VAE
from tinsmith.diffusion.layouts import Layout
from tinsmith.diffusion.schedules import TIMESTEPS, FlowMatching
from tinsmith.diffusion.text import T5, Clip, Tensors
from tinsmith.errors import Phrase, UsageError
from tinsmith.models.files.stored_tensor import StoredTensor
from tinsmith.nn.instances import can_bypass

JOINT_LAYERS = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")  # the text's side of attention


class PooledClip(Clip):
    classes = ("CLIPTextModel",)

    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        return {"pooled": model(**tokens).pooler_output}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"pooled": (self.config.hidden_size,)}


def rope(x: Tensor, tables: tuple[Tensor, Tensor], sequence_dim: int) -> Tensor:
    """The tables give each angle twice, for the two neighbouring channels of its pair."""
    cos, sin = (table[:, ::2].to(x.device) for table in tables)
    return blocks.rope(x.transpose(sequence_dim, 1), cos, sin).transpose(sequence_dim, 1)


def fp32_angles(_: type) -> dict[str, Any]:
    """diffusers takes float64 wherever there is one. fp32 is within 1e-4 radians of that, and the same everywhere."""

    def forward(self: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
        columns: Any = ids.float().unbind(1)  # diffusers takes tensors, though its annotation leaves them out
        axes = [
            get_1d_rotary_pos_embed(width, positions, self.theta, use_real=True, freqs_dtype=torch.float32)
            for width, positions in zip(self.axes_dim, columns, strict=False)
        ]
        return torch.cat([cos for cos, _ in axes], -1), torch.cat([sin for _, sin in axes], -1)

    return {"forward": forward}


def _modulation(norm: Any, temb: Tensor) -> Any:
    return norm.linear(norm.silu(temb))


def _double_block(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: Any = None,
    ) -> Any:
        x, text, angles = hidden_states, encoder_hidden_states, image_rotary_emb
        norm, of_text = self.norm1, self.norm1_context
        if not (blocks.is_plain(x, joint_attention_kwargs) and can_bypass(norm) and can_bypass(of_text)):
            return own(self, x, text, temb, angles, joint_attention_kwargs)
        return blocks.two_streams(
            blocks.Stream(text, _modulation(of_text, temb), of_text.norm, self.norm2_context, self.ff_context),
            blocks.Stream(x, _modulation(norm, temb), norm.norm, self.norm2, self.ff),
            lambda *inputs: self.attn(*inputs, image_rotary_emb=angles),
        )

    return {"forward": forward}


def _single_block(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: Any = None,
    ) -> Any:
        image, text, angles = hidden_states, encoder_hidden_states, image_rotary_emb
        if not (blocks.is_plain(image, joint_attention_kwargs) and can_bypass(self.norm)):
            return own(self, image, text, temb, angles, joint_attention_kwargs)
        x, (shift, scale, gate) = torch.cat([text, image], 1), _modulation(self.norm, temb)[:, None].chunk(3, -1)
        normed = blocks.modulated(self.norm.norm, x, shift, scale)
        both = torch.cat([self.attn(normed, image_rotary_emb=angles), self.act_mlp(self.proj_mlp(normed))], -1)
        return blocks.gated_sum(x, gate, self.proj_out(both)).tensor_split([text.shape[1]], 1)

    return {"forward": forward}


class Flux(Pipeline):
    title = "Flux"
    pipeline_classes = ("FluxPipeline",)
    denoiser, denoiser_class = "transformer", "FluxTransformer2DModel"
    text_encoders = (PooledClip, T5)
    patch_size, latent_side = 2, 128
    schedule = FlowMatching(patch_size)
    default_guidance = 3.5
    target_layers = (*Pipeline.target_layers, *JOINT_LAYERS, "proj_mlp", "proj_out")
    fused_parts = FusedParts(
        source,
        {"apply_rotary_emb": rope},
        {
            source.FluxPosEmbed: fp32_angles,
            source.FluxTransformerBlock: _double_block,
            source.FluxSingleTransformerBlock: _single_block,
        },
    )
    layout = layouts.FLUX

    def predict(self, model: Any, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        patches = functional.pixel_unshuffle(latents, self.patch_size)
        rows, columns = (torch.arange(side, device=latents.device).float() for side in patches.shape[2:])
        prediction = model(
            hidden_states=patches.flatten(2).transpose(1, 2).contiguous(),
            encoder_hidden_states=given.text["states"],
            pooled_projections=given.text["pooled"],
            timestep=timesteps / TIMESTEPS,
            guidance=torch.full_like(timesteps, given.guidance) if model.config.guidance_embeds else None,
            img_ids=torch.cartesian_prod(rows[:1], rows, columns),
            txt_ids=rows.new_zeros(given.text["states"].shape[1], 3),
        ).sample
        return functional.pixel_shuffle(prediction.transpose(1, 2).reshape(patches.shape), self.patch_size)

    def guidance(self, scale: float | None, negative_prompt: str | None) -> Guidance:
        """The model is distilled: it reads the scale itself, if it was made to take any."""
        if negative_prompt is not None:
            cause = Phrase("{negative_prompt} needs classifier-free guidance, and Flux takes none")
            raise UsageError(cause, "leave it out")
        if (scale or 0) > 1 and not self.config(self.denoiser).get("guidance_embeds"):
            remedy = Phrase("leave out {guidance}")
            raise UsageError("this Flux, like FLUX.1-schnell, was made to sample without guidance", remedy)
        return Guidance(self.default_guidance if scale is None else scale, classifier_free=False)

    def layouts(self) -> dict[str, Layout]:
        clip, t5 = layouts.clip("text_encoders.clip_l."), Layout(("text_encoders.t5xxl.transformer.",))
        return super().layouts() | {VAE: layouts.vae("vae."), "text_encoder": clip, "text_encoder_2": t5}

    @classmethod
    def origin(cls, tensors: Mapping[str, StoredTensor]) -> str | None:
        if not tensors.keys() >= {"vector_in.in_layer.weight", "double_blocks.0.img_attn.qkv.weight"}:
            return None
        return f"black-forest-labs/FLUX.1-{'dev' if 'guidance_in.in_layer.weight' in tensors else 'schnell'}"

    def known_as(self) -> tuple[str, str]:
        return f"flux-1-{'dev' if self.config(self.denoiser).get('guidance_embeds') else 'schnell'}", "flux1"


FAMILY = Flux
