"""Adapters on the small pipelines, and how ComfyUI and Draw Things read a file of them, after their sources."""

import re

import torch

from tinsmith.diffusion.adapter_files import save_adapters
from tinsmith.diffusion.model import load_for_training, loader_for
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.runs.settings import Settings

_CLIP_LAYER = re.compile(r"encoder\.layers\.\d+\.(mlp\.fc[12]|self_attn\.(q|k|v|out)_proj)")
# ComfyUI joins these models' projections, and maps diffusers' names onto slices of them by a table for each model.
# Qwen-Image it keeps under diffusers' names.
_IN_FLUX = (
    r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)|norm1(_context)?\.linear"
    r"|ff(_context)?\.(net\.0\.proj|net\.2|linear_in|linear_out))"
    r"|single_transformer_blocks\.\d+\.(attn\.(to_[qkv]|to_qkv_mlp_proj|to_out)|proj_mlp|proj_out|norm\.linear)"
    r"|proj_out|x_embedder|context_embedder|norm_out\.linear|time_text_embed\.\w+\.linear_[12]"
)
_IN_Z_IMAGE = (
    r"(layers|noise_refiner|context_refiner)\.\d+\.(attention\.(to_[qkv]|to_out\.0)|feed_forward\.w[123]"
    r"|adaLN_modulation\.0)|all_final_layer\.2-1\.(linear|adaLN_modulation\.1)|all_x_embedder\.2-1|cap_embedder\.1"
    r"|t_embedder\.mlp\.[02]"
)
_MAPPED = {"Flux": _IN_FLUX, "Flux2": _IN_FLUX, "ZImage": _IN_Z_IMAGE, "QwenImage": ".*"}


def loaded_for(settings):
    pipeline = open_pipeline(settings.model)
    return load_for_training(settings, loader_for(settings, pipeline, torch.device("cpu"), torch.float32))


def trained(model, folder, **options):
    """With an adapter that is far from its start, and whose alpha is no simple multiple of its rank."""
    loaded = loaded_for(Settings(str(model), folder, rank=2, alpha=3.0, train_text_encoder=True, **options))
    torch.manual_seed(1)
    for parameter in (each for each in loaded.models.parameters() if each.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    folder.mkdir(parents=True)
    save_adapters(dict(loaded.models.items()), loaded.loader, folder)
    return loaded


def _layers(models):
    for component, model in models.items():
        for name, weight in model.named_parameters():
            if name.endswith(".weight"):
                yield component, name.removeprefix("text_model.").removesuffix(".weight"), weight


def _names_in_comfyui(model, component, path):
    flat = path.replace(".", "_")
    if component == "unet":  # its names with dots are those of diffusers' attention processors of 2023
        return [f"lora_unet_{flat}", "unet." + path.replace(".to_", ".processor.to_").replace("to_out.0", "to_out")]
    if component == "transformer":
        is_mapped = re.fullmatch(_MAPPED.get(type(model).__name__.removesuffix("Transformer2DModel"), ".*"), path)
        return [f"transformer.{path}", f"lycoris_{flat}"] if is_mapped else []
    if not _CLIP_LAYER.fullmatch(path):
        return []
    owners = ("te", "te1") if component == "text_encoder" else ("te2",)
    return [f"{component}.text_model.{path}", *(f"lora_{owner}_text_model_{flat}" for owner in owners)]


@torch.no_grad()
def patch_as_comfyui(models, tensors):
    """Changes the weights of the plain `models`, and returns the keys that it had no use for."""
    left = dict(tensors)
    for component, path, weight in _layers(models):
        for stem in _names_in_comfyui(models[component], component, path):

            def take(*endings, stem=stem):
                return next((left.pop(f"{stem}.{each}").float() for each in endings if f"{stem}.{each}" in left), None)

            alpha, rank = take("alpha"), None
            if (up := take("lora_up.weight", "lora_B.weight")) is not None:
                down = take("lora_down.weight", "lora_A.weight")
                update, rank = up.flatten(1) @ down.flatten(1), len(down)
            elif (first := take("lokr_w1")) is not None:
                if (second := take("lokr_w2")) is None:
                    second, rank = take("lokr_w2_a") @ (last := take("lokr_w2_b")), len(last)
                update = torch.kron(first[..., None, None] if second.dim() == 4 else first, second)
            else:
                continue
            norms = weight.flatten(1).norm(dim=1) + torch.finfo().eps  # before the update, unlike DoRA's own
            weight += update.view_as(weight) * (1 if alpha is None or rank is None else alpha / rank)
            if (scales := take("dora_scale")) is not None:
                weight *= scales / norms.view(-1, *[1] * (weight.dim() - 1))
    return sorted(left)


@torch.no_grad()
def patch_as_draw_things(models, tensors):
    """Likewise. It reads plain LoRA, and finds a layer by dropping up to two words from the start of a key."""
    weights = {}
    for component, path, weight in _layers(models):
        if component in ("unet", "transformer"):
            weights["denoiser", path.replace(".", "_")] = weight
        elif "unet" in models:
            weights[component, f"text_model_{path.replace('.', '_')}"] = weight
    left = dict(tensors)
    for key in [key for key in tensors if key.endswith((".lora_up.weight", ".lora_B.weight"))]:
        stem, matrix, _ = key.rsplit(".", 2)
        words = stem.replace(".", "_").split("_")
        owners = ("denoiser", "text_encoder_2" if words[1] == "te2" else "text_encoder")
        names = ((owner, "_".join(words[dropped:])) for owner in owners for dropped in range(3))
        if (weight := next((weights[name] for name in names if name in weights), None)) is not None:
            up, down = left.pop(key), left.pop(f"{stem}.{'lora_down' if matrix == 'lora_up' else 'lora_A'}.weight")
            weight += (
                (up.flatten(1) @ down.flatten(1)).view_as(weight) * left.pop(f"{stem}.alpha", len(down)) / len(down)
            )
    return sorted(left)
