"""Small diffusion pipelines of the real classes, with random weights, and images to train them on."""

import inspect
import json
import shutil
import string

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

SIZE = 32  # pixels; the VAEs halve that
TEXT_WIDTH = 16
_LETTERS = string.ascii_lowercase
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_QWEN = {"vocab_size": 260, "hidden_size": TEXT_WIDTH, "intermediate_size": 32, "initializer_range": 0.1}
_QWEN |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def clip_tokenizer(length=16):
    tokens = [*_LETTERS, *(f"{letter}</w>" for letter in _LETTERS), "<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=length)


def clip(kind=transformers.CLIPTextModel, width=TEXT_WIDTH, length=16):
    end = 2 * len(_LETTERS) + 1
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "projection_dim": width, "vocab_size": end + 1}
    tokens = {"bos_token_id": end - 1, "eos_token_id": end, "pad_token_id": end, "max_position_embeddings": length}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **tokens))


def t5(number):
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((letter, -1.0) for letter in "▁" + _LETTERS)]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=24)
    config = transformers.T5Config(
        vocab_size=len(pieces), d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu"
    )
    suffix = "" if number == 1 else f"_{number}"
    return {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": transformers.T5EncoderModel(config)}


def vae(kind=diffusers.AutoencoderKL, **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return kind(block_out_channels=(8, 8), norm_num_groups=2, sample_size=SIZE, **blocks, **options)


def denoiser(family):
    if family == "flux":
        widths = {"joint_attention_dim": 32, "pooled_projection_dim": TEXT_WIDTH, "axes_dims_rope": (4, 6, 6)}
        layers = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}
        return diffusers.FluxTransformer2DModel(in_channels=16, guidance_embeds=True, **layers, **widths)
    if family == "flux2":
        widths = {"joint_attention_dim": 3 * TEXT_WIDTH, "axes_dims_rope": (4,) * 4, "timestep_guidance_channels": 32}
        layers = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
        return diffusers.Flux2Transformer2DModel(in_channels=16, guidance_embeds=False, **layers, **widths)
    if family == "z_image":
        layers = {"dim": 48, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
        model = diffusers.ZImageTransformer2DModel(
            in_channels=4, cap_feat_dim=TEXT_WIDTH, axes_dims=[4, 6, 6], **layers
        )
        for token in (model.x_pad_token, model.cap_pad_token):
            torch.nn.init.normal_(token)
        return model
    if family == "qwen_image":
        widths = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": (4, 6, 6)}
        return diffusers.QwenImageTransformer2DModel(
            num_layers=2, num_attention_heads=2, attention_head_dim=16, **widths
        )
    options = {"cross_attention_dim": TEXT_WIDTH, "use_linear_projection": family != "sd"}
    if family == "sdxl":
        options |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
        options |= {"projection_class_embeddings_input_dim": 6 * 8 + TEXT_WIDTH, "cross_attention_dim": 2 * TEXT_WIDTH}
    return diffusers.UNet2DConditionModel(
        sample_size=SIZE // 2,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **options,
    )


def build_sd(variant="sd"):
    text = {"tokenizer": clip_tokenizer(), "text_encoder": clip()}
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **_BETAS)
    if variant == "sd-v":
        scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False, **_BETAS)
    extras = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline(vae=vae(), unet=denoiser(variant), scheduler=scheduler, **text, **extras)


def build_sdxl():
    text = {"tokenizer": clip_tokenizer(), "text_encoder": clip()}
    text |= {"tokenizer_2": clip_tokenizer(), "text_encoder_2": clip(transformers.CLIPTextModelWithProjection)}
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **_BETAS)
    return diffusers.StableDiffusionXLPipeline(vae=vae(), unet=denoiser("sdxl"), scheduler=scheduler, **text)


def build_flux():
    text = {"tokenizer": clip_tokenizer(), "text_encoder": clip()}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0)
    coder = vae(scaling_factor=0.36, shift_factor=0.12, use_quant_conv=False, use_post_quant_conv=False)
    return diffusers.FluxPipeline(scheduler=scheduler, vae=coder, transformer=denoiser("flux"), **text, **t5(2))


def qwen_tokenizer():
    """A token for each byte, and a template that has Qwen3's switch."""
    vocab = {byte: index for index, byte in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    template = "<{{ messages[0].content }}>{{ 'go' if add_generation_prompt }}{{ '!' if enable_thinking is false }}"
    return transformers.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=template)


def qwen3(layers):
    config = transformers.Qwen3Config(num_hidden_layers=layers, head_dim=8, tie_word_embeddings=True, **_QWEN)
    return {"tokenizer": qwen_tokenizer(), "text_encoder": transformers.Qwen3ForCausalLM(config)}


def build_flux2():
    coder = vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    coder.bn.running_mean.normal_(std=0.3)
    coder.bn.running_var.uniform_(0.5, 2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0)
    return diffusers.Flux2KleinPipeline(scheduler, coder, transformer=denoiser("flux2"), **qwen3(28))


def build_z_image():
    coder = vae(scaling_factor=0.36, shift_factor=0.12, use_quant_conv=False, use_post_quant_conv=False)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    return diffusers.ZImagePipeline(scheduler, coder, transformer=denoiser("z_image"), **qwen3(2))


def build_qwen_image():
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
    coder = diffusers.AutoencoderKLQwenImage(latents_mean=[-0.7, 0.1, 0.9, 0], latents_std=[2.8, 1.4, 2, 1], **sizes)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    text = _QWEN | {"num_hidden_layers": 2, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": TEXT_WIDTH}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    shifts = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts)
    return diffusers.QwenImagePipeline(scheduler, coder, encoder, qwen_tokenizer(), denoiser("qwen_image"))


def pipeline(family):
    """Each module NAME in tinsmith.diffusion.families has its `build_NAME` here. "sd-v" is "sd" with v-prediction."""
    torch.manual_seed(0)
    made = build_sd(family) if family == "sd-v" else globals()[f"build_{family}"]()
    for model in made.components.values():
        if isinstance(model, torch.nn.Module):
            model.eval()
    made.set_progress_bar_config(disable=True)
    return made


def denoiser_inputs(family, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    if family == "flux":
        grid = torch.cartesian_prod(torch.zeros(1), torch.arange(3.0) * 60, torch.arange(4.0)).to(device)
        inputs = {"hidden_states": normal(2, 12, 16), "encoder_hidden_states": normal(2, 5, 32)}
        inputs |= {"pooled_projections": normal(2, TEXT_WIDTH), "img_ids": grid, "txt_ids": grid.new_zeros(5, 3)}
        return inputs | {"timestep": grid.new_tensor([0.2, 0.9]), "guidance": grid.new_ones(2)}
    times = torch.tensor([0.2, 0.9], device=device)
    if family == "flux2":
        inputs = {"hidden_states": normal(2, 12, 16), "encoder_hidden_states": normal(2, 5, 3 * TEXT_WIDTH)}
        return inputs | {"timestep": times, "img_ids": (normal(12, 4) * 30).float(), "txt_ids": normal(5, 4).float()}
    if family == "z_image":  # texts of unlike lengths, for which it makes masks
        return {"x": list(normal(2, 4, 1, 8, 6)), "t": times, "cap_feats": [normal(n, TEXT_WIDTH) for n in (5, 40)]}
    if family == "qwen_image":
        inputs = {"hidden_states": normal(2, 12, 16), "encoder_hidden_states": normal(2, 5, TEXT_WIDTH)}
        mask = torch.arange(5, device=device) < times[:, None] * 10
        return inputs | {"timestep": times, "img_shapes": [(1, 3, 4)], "encoder_hidden_states_mask": mask}
    width = 2 * TEXT_WIDTH if family == "sdxl" else TEXT_WIDTH
    inputs = {"sample": normal(2, 4, 8, 6), "timestep": 500, "encoder_hidden_states": normal(2, 5, width)}
    if family == "sdxl":
        inputs["added_cond_kwargs"] = {"text_embeds": normal(2, TEXT_WIDTH), "time_ids": normal(2, 6)}
    return inputs


def edit_weights(component, change):
    """`change` takes the tensors in a component's folder, and returns those to store."""
    (path,) = component.glob("*.safetensors")
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path)


def with_weight(model, copy, component, name, change):
    edit_weights(shutil.copytree(model, copy) / component, lambda tensors: tensors | {name: change(tensors[name])})
    return copy


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pixels(image):
    """Of an image, or of a path as a command prints it."""
    return np.asarray(image if isinstance(image, Image.Image) else Image.open(image.strip()), dtype=int)


def sampled_by_diffusers(model, seed=7, **options):
    """`model` is a pipeline or its folder."""
    made = model if callable(model) else diffusers.DiffusionPipeline.from_pretrained(model)
    generator = torch.Generator().manual_seed(seed)
    # Some pipelines would resize to their own sizes, or rewrite the prompt, unless they are told not to.
    options |= dict.fromkeys(
        inspect.signature(made).parameters.keys() & {"use_resolution_binning", "clean_caption"}, False
    )
    if isinstance(made, diffusers.QwenImagePipeline):  # which guides only if it is given one
        options = {"negative_prompt": " "} | options
    return pixels(
        made(prompt="A Dog", width=32, height=24, num_inference_steps=3, generator=generator, **options).images[0]
    )


def image(seed, size=(40, 40)):
    """Smooth patches of colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_images(folder, sizes):
    folder.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        image(index, size).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"image {_LETTERS[index]}\n")
    return folder
