"""The configurations of published pipelines, written as folders with no weights."""

import json
import string
from pathlib import Path
from typing import Any

import tokenizers
import transformers

# What each denoiser is known to have.
PARAMETERS = {"sd21": 865_910_724, "sdxl": 2_567_463_684, "flux": 11_901_408_320}
PARAMETERS |= {"klein": 3_875_544_576, "z_image": 6_154_908_736, "qwen_image": 20_430_401_088}

_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_CLIP_H = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23, "num_attention_heads": 16}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
_QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "tie_word_embeddings": True}
_QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
_QWEN_VL = {
    "text_config": _QWEN_7B | {"num_key_value_heads": 4, "rope_parameters": {"mrope_section": [16, 24, 24]}},
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
}
_KLEIN_4B = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
_FLOW, _SHIFTING = "FlowMatchEulerDiscreteScheduler", {"use_dynamic_shifting": True, "shift": 3.0}
_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}
_FLUX_VAE = _VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_FLUX_VAE |= {"scaling_factor": 0.3611, "shift_factor": 0.1159}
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
_CLASSES |= {"klein": "Flux2KleinPipeline", "z_image": "ZImagePipeline", "qwen_image": "QwenImagePipeline"}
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
        "vae": ("AutoencoderKL", _FLUX_VAE),
        "text_encoder": ("CLIPTextModel", _CLIP_L),
        "text_encoder_2": ("T5EncoderModel", _T5_XXL),
        "scheduler": (_FLOW, _SHIFTING),
    },
    "klein": {
        "transformer": ("Flux2Transformer2DModel", _KLEIN_4B | {"guidance_embeds": False}),
        "vae": ("AutoencoderKLFlux2", _VAE),
        "text_encoder": ("Qwen3ForCausalLM", _QWEN3_4B),
        "scheduler": (_FLOW, _SHIFTING),
    },
    "z_image": {
        "transformer": ("ZImageTransformer2DModel", {}),
        "vae": ("AutoencoderKL", _FLUX_VAE),
        "text_encoder": ("Qwen3Model", _QWEN3_4B),
        "scheduler": (_FLOW, {"shift": 6.0}),
    },
    "qwen_image": {
        "transformer": ("QwenImageTransformer2DModel", {}),
        "vae": ("AutoencoderKLQwenImage", {}),
        "text_encoder": ("Qwen2_5_VLForConditionalGeneration", _QWEN_VL),
        "scheduler": (_FLOW, _SHIFTING),
    },
}


def letter_tokenizer() -> transformers.CLIPTokenizer:
    """Its first two tokens begin and end a text."""
    letters = string.ascii_lowercase
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    return transformers.CLIPTokenizer(vocab={each: n for n, each in enumerate(tokens)}, merges=[], model_max_length=77)


def byte_tokenizer() -> transformers.Qwen2Tokenizer:
    vocab = {byte: index for index, byte in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    return transformers.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template="user {{ messages[0].content }}")


def write_configurations(name: str, folder: Path) -> Path:
    index: dict[str, object] = {"_class_name": _CLASSES[name]}
    for component, (class_name, config) in _COMPONENTS[name].items():
        is_text = component.startswith("text_encoder")
        index[component] = ["transformers" if is_text else "diffusers", class_name]
        (folder / component).mkdir(parents=True)
        file = "scheduler_config.json" if component == "scheduler" else "config.json"
        (folder / component / file).write_text(json.dumps(config))
        if is_text:
            made = byte_tokenizer() if class_name.startswith("Qwen") else letter_tokenizer()
            index[tokenizer := component.replace("text_encoder", "tokenizer")] = ["transformers", type(made).__name__]
            made.save_pretrained(folder / tokenizer)
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
