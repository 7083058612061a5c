"""Shows that a diffusion run learns, where no pretrained pipeline is at hand.

    python benchmarks/diffusion_learning.py OTHER_PHOTOS SUBJECT_PHOTOS OUT

It pretrains a small Stable Diffusion at 32 pixels on crops of OTHER_PHOTOS, in plain torch, each captioned with its
file's name. Then `tinsmith finetune` adapts that to SUBJECT_PHOTOS. OUT/METHOD.png has a row of the subject's photos,
a row of samples from before and one from after. It takes minutes on one CPU core.
"""

import argparse
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from diffusion_architectures import letter_tokenizer
from PIL import Image, ImageOps
from torch.nn import functional

import tinsmith
from tinsmith import cli

SIDE = 32
CROPS_OF_EACH = 512
SAMPLES = 8
PROMPT = "a photo of a dog"
RATES = {"full": 1e-3, "lora": 2e-3}


def crops_of(folder: Path) -> tuple[torch.Tensor, list[str]]:
    generator, crops, paths = np.random.default_rng(0), [], sorted(folder.iterdir())
    for path in paths:
        photo = ImageOps.contain(Image.open(path).convert("RGB"), (256, 256))
        for _ in range(CROPS_OF_EACH):
            side = int(min(photo.size) * generator.uniform(0.4, 1))
            left, top = (int(generator.integers(length - side + 1)) for length in photo.size)
            crops.append(np.asarray(photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1, [path.stem for path in paths]


def fit(model: torch.nn.Module, loss_of, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, cycle_momentum=False)
    for _ in range(steps):
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{type(model).__name__}: {count:,} parameters, loss {loss.item():.4f}", flush=True)


def pretrained_vae(images: torch.Tensor, steps: int, rows: int) -> diffusers.AutoencoderKL:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32, 32), norm_num_groups=1, sample_size=SIDE, mid_block_add_attention=False, **blocks
    ).to(images.device)
    vae.quant_conv.bias.data[vae.config.latent_channels :] = -12  # so short a training must start with sharp latents

    def loss_of() -> torch.Tensor:
        # With the channels in any order and sign, it learns colours that the photos lack.
        batch = images[torch.randint(len(images), (rows,))][:, torch.randperm(3)]
        batch = batch * torch.randn_like(batch[..., :1, :1]).sign()
        latents = vae.encode(batch).latent_dist
        return functional.l1_loss(vae.decode(latents.sample()).sample, batch) + 1e-6 * latents.kl().mean()

    fit(vae, loss_of, steps)
    return vae.requires_grad_(False)


def pretrain(folder: Path, steps: int, rows: int) -> diffusers.StableDiffusionPipeline:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high")
    images, names = crops_of(folder)
    images = images.to(device := tinsmith.device())
    vae = pretrained_vae(images, 3 * steps, rows // 2)
    latents = torch.cat([vae.encode(part).latent_dist.mean for part in images.split(rows)])
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    latents *= vae.config.scaling_factor

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokenizer = letter_tokenizer()
    config = transformers.CLIPTextConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes)
    encoder = transformers.CLIPTextModel(config).requires_grad_(False)
    states = encoder(tokenizer([*names, ""], padding="max_length", return_tensors="pt").input_ids)[0].to(device)
    unet = diffusers.UNet2DConditionModel(
        sample_size=SIDE // 2,
        block_out_channels=(64, 128, 128),
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=64,
        use_linear_projection=True,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    ).to(device)
    scheduler = diffusers.DDIMScheduler(
        clip_sample=False,
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        steps_offset=1,
    )

    def loss_of() -> torch.Tensor:
        chosen = torch.randint(len(latents), (rows,), device=device)
        captions = torch.where(torch.rand(rows, device=device) < 0.1, len(names), chosen // CROPS_OF_EACH)
        clean, timesteps = latents[chosen], torch.randint(1000, (rows,), device=device)
        noise = torch.randn_like(clean)
        prediction = unet(scheduler.add_noise(clean, noise, timesteps), timesteps, states[captions]).sample
        return functional.mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps))

    fit(unet, loss_of, steps)
    return diffusers.StableDiffusionPipeline(
        vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def command(*words: object) -> None:
    if cli.main([str(word) for word in words]) != 0:
        raise SystemExit(f"tinsmith {words[0]} failed")


def samples(model: Path, out: Path) -> list[Path]:
    settings = ("--count", SAMPLES, "--seed", 0, "--guidance", 1, "--steps", 16)
    command("generate", "--model", model, "--prompt", PROMPT, "--out", out, *settings)
    return sorted(out.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("other_photos", "subject_photos", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--method", choices=RATES, default="full")
    parser.add_argument("--pretraining-steps", type=int, default=300)
    parser.add_argument("--pretraining-rows", type=int, default=8)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    base, run = arguments.out / "pretrained", arguments.out / arguments.method
    if not base.exists():
        pretrain(arguments.other_photos, arguments.pretraining_steps, arguments.pretraining_rows).save_pretrained(base)
    data = ("--data", arguments.subject_photos, "--caption", PROMPT, "--sample-count", 0, "--eval-every", 100)
    how = ("--method", arguments.method, "--lr", RATES[arguments.method], "--steps", arguments.steps)
    command("finetune", "--model", base, "--out", run, *data, *how)
    rows = [sorted(arguments.subject_photos.iterdir()), samples(base, run / "before"), samples(run, run / "after")]
    sheet = Image.new("RGB", (SAMPLES * SIDE, len(rows) * SIDE), "white")
    for top, paths in enumerate(rows):
        for left, path in enumerate(paths):
            sheet.paste(ImageOps.fit(Image.open(path), (SIDE, SIDE)), (left * SIDE, top * SIDE))
    sheet.save(run.with_suffix(".png"))


if __name__ == "__main__":
    main()
