"""Qwen-Image: a flow-matching transformer over patches of a video VAE's latents, which reads Qwen2.5-VL's states."""

from typing import Any, ClassVar

import torch
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import (
    QwenImageCausalConv3d,
    QwenImageDecoder3d,
    QwenImageEncoder3d,
)
from diffusers.models.transformers import transformer_qwenimage as source
from torch import Tensor
from torch.nn import functional

from tinsmith.diffusion import blocks, layouts
from tinsmith.diffusion.families.base import Conditioning, FusedParts, Guidance, Pipeline
from tinsmith.diffusion.families.flux import JOINT_LAYERS
from tinsmith.diffusion.latents import TILE_LATENT_SIDE, Autoencoder
from tinsmith.diffusion.schedules import TIMESTEPS, FlowMatching
from tinsmith.diffusion.text import LanguageModel, Tensors
from tinsmith.nn.instances import override_methods

_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_UNREAD_TOKENS = 34  # those of the template before the text


class QwenVl(LanguageModel):
    classes, pads = ("Qwen2_5_VLForConditionalGeneration",), False

    def length(self) -> int:
        return _UNREAD_TOKENS + self.max_length()

    def render(self, text: str) -> str:
        return _TEMPLATE.format(text)

    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        return {"states": model.base_model(**tokens, use_cache=False).last_hidden_state[:, _UNREAD_TOKENS:]}


class VideoAutoencoder(Autoencoder):
    """An image is a video of one frame. Each channel of the latents has its own mean and deviation."""

    classes = ("AutoencoderKLQwenImage",)

    def latent_size(self, config: Any) -> tuple[int, int]:
        return config.z_dim, 2 ** len(config.temperal_downsample)

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents, (shift, scale) = _for_images(vae).encode(pixels.unsqueeze(2)).latent_dist, self._statistics(vae)
        mean, log_variance = (each.squeeze(2).float().cpu() for each in (latents.mean, latents.logvar))
        return (mean - shift) / scale, (log_variance / 2).exp() / scale

    def decode(self, vae: Any, latents: Tensor) -> Any:
        side, (shift, scale) = TILE_LATENT_SIDE * self.latent_size(vae.config)[1], self._statistics(vae)
        vae.enable_tiling(side, side, side * 3 // 4, side * 3 // 4)
        latents = (latents * scale + shift).to(vae.device).to(vae.dtype)
        return _for_images(vae).decode(latents.unsqueeze(2)).sample.squeeze(2)

    def _statistics(self, vae: Any) -> Tensor:
        return torch.tensor([vae.config.latents_mean, vae.config.latents_std], device="cpu")[..., None, None]


def _for_images(vae: Any) -> Any:
    """It would pad each layer's input with two empty frames, and keep a copy of it for the next frame."""
    for module in vae.modules():
        if isinstance(module, QwenImageCausalConv3d):
            override_methods(module, _last_tap)
        elif isinstance(module, QwenImageEncoder3d | QwenImageDecoder3d):
            override_methods(module, _without_cache)
    return vae


def _last_tap(_: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        weight, padding = self.weight[:, :, -1].contiguous(), (self._padding[2], self._padding[0])
        return functional.conv2d(x.squeeze(2), weight, self.bias, self.stride[1:], padding).unsqueeze(2)

    return {"forward": forward}


def _without_cache(base: Any) -> dict[str, Any]:
    return {"forward": lambda self, x, **_: base.forward(self, x)}


def _rope(x: Tensor, turns: Any, use_real: bool = True) -> Any:
    return source.apply_rotary_emb_qwen(x, turns) if use_real else blocks.complex_rope(x, turns)


def _block(base: Any) -> dict[str, Any]:
    own = base.forward

    def forward(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: Any = None,
        modulate_index: Any = None,
    ) -> Any:
        x, text, mask, angles = hidden_states, encoder_hidden_states, encoder_hidden_states_mask, image_rotary_emb
        if not blocks.is_plain(x, joint_attention_kwargs, modulate_index, self.zero_cond_t):
            return own(self, x, text, mask, temb, angles, joint_attention_kwargs, modulate_index)
        return blocks.two_streams(
            blocks.Stream(text, self.txt_mod(temb), self.txt_norm1, self.txt_norm2, self.txt_mlp),
            blocks.Stream(x, self.img_mod(temb), self.img_norm1, self.img_norm2, self.img_mlp),
            lambda *inputs: self.attn(*inputs, encoder_hidden_states_mask=mask, image_rotary_emb=angles),
        )

    return {"forward": forward}


class QwenImage(Pipeline):
    title = "Qwen-Image"
    pipeline_classes = ("QwenImagePipeline",)
    denoiser, denoiser_class = "transformer", "QwenImageTransformer2DModel"
    text_encoders = (QwenVl,)
    autoencoder, patch_size, latent_side = VideoAutoencoder(), 2, 128
    schedule = FlowMatching(patch_size)
    default_guidance = 4.0
    target_layers = (*Pipeline.target_layers, *JOINT_LAYERS)
    fused_parts = FusedParts(source, {"apply_rotary_emb_qwen": _rope}, {source.QwenImageTransformerBlock: _block})
    layout = layouts.UNCHANGED
    origins: ClassVar = {"transformer_blocks.0.img_mod.1.weight": "Qwen/Qwen-Image"}

    def predict(self, model: Any, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Any:
        patches = functional.pixel_unshuffle(latents, self.patch_size)
        prediction = model(
            hidden_states=patches.flatten(2).transpose(1, 2).contiguous(),
            encoder_hidden_states=given.text["states"],
            timestep=timesteps / TIMESTEPS,
            img_shapes=[(1, *patches.shape[2:])],
        ).sample
        return functional.pixel_shuffle(prediction.transpose(1, 2).reshape(patches.shape), self.patch_size)

    def guidance(self, scale: float | None, negative_prompt: str | None) -> Guidance:
        """Its makers' empty prompt is a space."""
        guidance = super().guidance(scale, negative_prompt)
        return Guidance(guidance.scale, True, negative_prompt or " ") if guidance.classifier_free else guidance

    def guide(self, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Each patch keeps the norm that it has without guidance."""
        both = torch.cat([super().guide(negative, positive, scale), positive])
        guided, plain = functional.pixel_unshuffle(both, self.patch_size).chunk(2)
        ratios = plain.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True)
        return functional.pixel_shuffle(guided * ratios, self.patch_size)

    def empty_component(self, name: str, dtype: torch.dtype) -> Any:
        model = super().empty_component(name, dtype)
        if name == self.denoiser:  # its angles are neither parameters nor buffers, so no file would fill them
            with torch.device("cpu"):
                angles = model.pos_embed
                model.pos_embed = type(angles)(angles.theta, angles.axes_dim, angles.scale_rope)
        return model


FAMILY = QwenImage
