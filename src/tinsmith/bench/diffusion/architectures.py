"""The configurations of three published pipelines, written as folders with no weights."""

import json
import string
from pathlib import Path
from typing import Any

import transformers

# What each denoiser is known to have.
PARAMETERS = {"sd21": 865_910_724, "sdxl": 2_567_463_684, "flux": 11_901_408_320}

_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_CLIP_H = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23, "num_attention_heads": 16}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}
_FLUX_VAE = _VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_SD21 = {"sample_size": 96, "attention_head_dim": [5, 10, 20, 20], "cross_attention_dim": 1024}
_SDXL = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": [5, 10, 20],
    "transformer_layers_per_block": [1, 2, 10],
    "cross_attention_dim": 2048,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_CLASSES = {"sd21": "StableDiffusionPipeline", "sdxl": "StableDiffusionXLPipeline", "flux": "FluxPipeline"}
_COMPONENTS: dict[str, dict[str, tuple[str, Any]]] = {
    "sd21": {
        "unet": ("UNet2DConditionModel", _SD21 | {"use_linear_projection": True, "upcast_attention": True}),
        "vae": ("AutoencoderKL", _VAE),
        "text_encoder": ("CLIPTextModel", _CLIP_H),
        "scheduler": ("DDIMScheduler", _BETAS | {"prediction_type": "v_prediction"}),
    },
    "sdxl": {
        "unet": ("UNet2DConditionModel", _SDXL | {"use_linear_projection": True}),
        "vae": ("AutoencoderKL", _VAE | {"scaling_factor": 0.13025}),
        "text_encoder": ("CLIPTextModel", _CLIP_L),
        "text_encoder_2": ("CLIPTextModelWithProjection", _CLIP_G | {"projection_dim": 1280}),
        "scheduler": ("EulerDiscreteScheduler", _BETAS),
    },
    "flux": {
        "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
        "vae": ("AutoencoderKL", _FLUX_VAE | {"scaling_factor": 0.3611, "shift_factor": 0.1159}),
        "text_encoder": ("CLIPTextModel", _CLIP_L),
        "text_encoder_2": ("T5EncoderModel", _T5_XXL),
        "scheduler": ("FlowMatchEulerDiscreteScheduler", {"use_dynamic_shifting": True, "shift": 3.0}),
    },
}


def letter_tokenizer() -> transformers.CLIPTokenizer:
    """Its first two tokens begin and end a text."""
    letters = string.ascii_lowercase
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    return transformers.CLIPTokenizer(vocab={each: n for n, each in enumerate(tokens)}, merges=[], model_max_length=77)


def write_configurations(name: str, folder: Path) -> Path:
    index: dict[str, object] = {"_class_name": _CLASSES[name]}
    for component, (class_name, config) in _COMPONENTS[name].items():
        is_text = component.startswith("text_encoder")
        index[component] = ["transformers" if is_text else "diffusers", class_name]
        (folder / component).mkdir(parents=True)
        file = "scheduler_config.json" if component == "scheduler" else "config.json"
        (folder / component / file).write_text(json.dumps(config))
        if is_text:
            index[tokenizer := component.replace("text_encoder", "tokenizer")] = ["transformers", "CLIPTokenizer"]
            letter_tokenizer().save_pretrained(folder / tokenizer)
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
