"""Shows that a diffusion run learns, where no pretrained pipeline is at hand.

It pretrains a small Stable Diffusion in plain torch, on crops of the first folder's photos, each captioned with its
file's name. Then `tinsmith finetune` adapts that to the second folder's.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.nn import functional

from tinsmith.bench.diffusion.architectures import letter_tokenizer
from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.diffusion.components import silence_logging
from tinsmith.diffusion.data.folder import Reading, read_examples
from tinsmith.errors import UsageError

SIDE = 32
CROPS_OF_EACH = 512
ROWS = 8
PROMPT = "a photo of a dog"
SAMPLING = {"count": 8, "seed": 0, "guidance": 1, "steps": 16}
PRETRAINING_STEPS = 300


def run(request: Request) -> Iterator[Table]:
    if len(request.data) != 2:
        raise UsageError("diffusion_learning takes --data twice", "a folder of any photos, then one of a subject's")
    others, _ = ([each.path for each in read_examples(path, Reading(PROMPT))[0]] for path in request.data)
    steps = request.steps or 800
    silence_logging()
    with request.folder() as folder:
        base, out = folder / "base", folder / "run"
        torch.set_flush_denormal(True)  # subnormals are slow on a CPU
        try:
            pretrain(others, request.device).save_pretrained(base)
        finally:
            torch.set_flush_denormal(False)
        data = {"data": request.data[1], "caption": PROMPT, "sample_count": 0, "cache_dir": folder / "cache"}
        tuning = {"method": "full", "lr": 1e-3, "schedule": "cosine", "batch_size": 4, "steps": steps}
        request.tinsmith("finetune", model=base, **data, **tuning, out=out, eval_every=100)
        summary = json.loads((out / "summary.json").read_text())
        records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        samples = Path(tempfile.mkdtemp(prefix="tinsmith-samples-", dir=request.scratch))
        for name, model in (("before", base), ("after", out)):
            request.tinsmith("generate", model=model, prompt=PROMPT, out=samples / name, **SAMPLING)
        print(f"samples from before and after are in {samples}", file=sys.stderr)
    losses = [(summary["held_out_loss_before"], 0), (summary["held_out_loss_after"], steps)]
    check(all(loss for loss, _ in losses), "no photo is held out, or its loss is not finite")
    lowest = min(losses + [(each["held_out_loss"], each["step"]) for each in records if each.get("held_out_loss")])
    rows = {"before": losses[0], "at its lowest": lowest, "after": losses[1]}
    figures = [Row(name, figures={"held-out loss": loss, "steps": step}) for name, (loss, step) in rows.items()]
    yield Table(f"A small Stable Diffusion, fine-tuned in full for {steps} steps", figures, f"{steps} steps")


def crops_of(paths: list[Path]) -> torch.Tensor:
    generator, crops = np.random.default_rng(0), []
    for path in paths:
        photo = ImageOps.contain(Image.open(path).convert("RGB"), (256, 256))
        for _ in range(CROPS_OF_EACH):
            side = int(min(photo.size) * generator.uniform(0.4, 1))
            left, top = (int(generator.integers(length - side + 1)) for length in photo.size)
            crops.append(np.asarray(photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1


def fit(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, cycle_momentum=False)
    for _ in range(steps):
        torch.autograd.backward(loss_of())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def pretrained_vae(images: torch.Tensor, steps: int, rows: int) -> Any:
    blocks: Any = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes: Any = {"block_out_channels": (32, 32), "norm_num_groups": 1, "mid_block_add_attention": False}
    vae: Any = diffusers.AutoencoderKL(sample_size=SIDE, **blocks, **sizes)
    vae.to(images.device)
    vae.quant_conv.bias.data[vae.config.latent_channels :] = -12  # so short a training must start with sharp latents

    def loss_of() -> torch.Tensor:
        # With the channels in any order and sign, it learns colours that the photos lack.
        batch = images[torch.randint(len(images), (rows,))][:, torch.randperm(3)]
        batch = batch * torch.randn_like(batch[..., :1, :1]).sign()
        latents = vae.encode(batch).latent_dist
        return functional.l1_loss(vae.decode(latents.sample()).sample, batch).add(latents.kl().mean(), alpha=1e-6)

    fit(vae, loss_of, steps)
    return vae.requires_grad_(False)


def pretrain(photos: list[Path], device: torch.device, rows: int = ROWS) -> Any:
    torch.manual_seed(0)
    images, names = crops_of(photos).to(device), [path.stem for path in photos]
    vae = pretrained_vae(images, 3 * PRETRAINING_STEPS, rows // 2)
    latents = torch.cat([vae.encode(part).latent_dist.mean for part in images.split(rows)])
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    latents *= vae.config.scaling_factor

    sizes: Any = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokenizer = letter_tokenizer()
    config = transformers.CLIPTextConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes)
    encoder = transformers.CLIPTextModel(config).requires_grad_(False)
    states = encoder(tokenizer([*names, ""], padding="max_length", return_tensors="pt").input_ids)[0].to(device)
    down: Any = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")}
    up: Any = {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")}
    sizes = {"sample_size": SIDE // 2, "block_out_channels": (64, 128, 128), "layers_per_block": 1}
    attention: Any = {"attention_head_dim": 2, "cross_attention_dim": 64, "use_linear_projection": True}
    unet: Any = diffusers.UNet2DConditionModel(**down, **up, **sizes, **attention)
    training: Any = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}
    scheduler: Any = diffusers.DDIMScheduler(**training, clip_sample=False, timestep_spacing="trailing", steps_offset=1)

    def loss_of() -> torch.Tensor:
        chosen = torch.randint(len(latents), (rows,), device=device)
        captions = torch.where(torch.rand(rows, device=device) < 0.1, len(names), chosen // CROPS_OF_EACH)
        clean, timesteps = latents[chosen], torch.randint(1000, (rows,), device=device)
        noise = torch.randn_like(clean)
        prediction = unet(scheduler.add_noise(clean, noise, timesteps), timesteps, states[captions]).sample
        return functional.mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps))

    fit(unet.to(device), loss_of, PRETRAINING_STEPS)
    return diffusers.StableDiffusionPipeline(
        vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
