"""Fine-tunes Stable Diffusion 1 or 2 with diffusers and accelerate, in pure bf16. Two lines of it are Tinsmith's.

python examples/diffusion_with_accelerate.py MODEL photos "a photo of sks dog"
python examples/diffusion_with_accelerate.py MODEL photos "a photo of sks dog" --resume runs/example/checkpoint-100
python examples/diffusion_with_accelerate.py MODEL photos "a photo of sks dog" --lokr --int8 --lr 1e-3
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, StableDiffusionPipeline
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import tinsmith

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("photos", type=Path, help="a folder of JPEG and PNG files")
parser.add_argument("caption")
parser.add_argument("--out", type=Path, default=Path("runs/example"))
parser.add_argument("--resume", type=Path, metavar="CHECKPOINT")
parser.add_argument("--lokr", action="store_true", help="train a LyCORIS adapter in place of the whole UNet")
parser.add_argument("--int8", action="store_true", help="with --lokr: hold the frozen weights in optimum-quanto's int8")
parser.add_argument("--lr", type=float, default=5e-6)
for name, default in {"resolution": 512, "steps": 400, "batch-size": 1, "save-every": 100}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
options = parser.parse_args()
if options.int8 and not options.lokr:
    parser.error("--int8 freezes the UNet, so it needs --lokr")

accelerator = Accelerator(mixed_precision="no")  # no autocast, and no fp32 copy of any weight
device = accelerator.device
pipeline = StableDiffusionPipeline.from_pretrained(options.model, dtype=torch.bfloat16)
tinsmith.patch(pipeline)

with torch.no_grad():
    vae, size = pipeline.vae.to(device), (options.resolution, options.resolution)
    paths = sorted(path for path in options.photos.glob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    photos = (ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), size) for path in paths)
    pixels = (pipeline.image_processor.preprocess(photo).to(device, vae.dtype) for photo in photos)
    latents = torch.cat([vae.encode(each).latent_dist.mean for each in pixels]).float() * vae.config.scaling_factor
    pipeline.text_encoder.to(device)
    text, _ = pipeline.encode_prompt(options.caption, device, options.batch_size, do_classifier_free_guidance=False)
unet, noising = pipeline.unet.train(), DDPMScheduler.from_config(pipeline.scheduler.config)
del pipeline, vae
unet.enable_gradient_checkpointing()

if options.int8:
    from optimum import quanto

    quanto.quantize(unet, weights=quanto.qint8, include=["*.attn?.*", "*.ff.*"])
    quanto.freeze(unet)
if options.lokr:
    import lycoris

    torch.manual_seed(0)
    lycoris.LycorisNetwork.apply_preset({"target_module": ["Attention", "FeedForward"]})
    adapter = lycoris.create_lycoris(unet.requires_grad_(False), linear_dim=16, linear_alpha=16, algo="lokr", factor=8)
    adapter.apply_to()
    unet.adapter = adapter.to(torch.bfloat16)  # as a part of the UNet, accelerate moves it and shares its gradients

    # A checkpoint then holds the adapter, in place of the whole UNet.
    def save_adapter(models, weights, folder):
        weights.clear()
        if accelerator.is_main_process:
            save_file(adapter.state_dict(), Path(folder, "lycoris.safetensors"))

    def load_adapter(models, folder):
        models.clear()
        adapter.load_state_dict(load_file(Path(folder, "lycoris.safetensors")))

    accelerator.register_save_state_pre_hook(save_adapter)
    accelerator.register_load_state_pre_hook(load_adapter)

trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
optimizer = tinsmith.optim.AdamW8bit(trained, lr=options.lr, max_grad_norm=1.0)
model, optimizer = accelerator.prepare(unet, optimizer)
if options.resume:
    accelerator.load_state(options.resume, map_location="cpu")

for step in range(int(options.resume.name.rpartition("-")[2]) + 1 if options.resume else 1, options.steps + 1):
    generator = torch.Generator().manual_seed(step * accelerator.num_processes + accelerator.process_index)
    clean = latents[torch.randint(len(latents), (options.batch_size,), generator=generator)]
    timesteps = torch.randint(noising.config.num_train_timesteps, (len(clean),), generator=generator).to(device)
    noise = torch.randn(clean.shape, generator=generator).to(device)
    target = noise if noising.config.prediction_type == "epsilon" else noising.get_velocity(clean, noise, timesteps)
    # Without autocast, tensors are cast by hand on their way into the model and out of it.
    prediction = model(noising.add_noise(clean, noise, timesteps).bfloat16(), timesteps, text).sample
    loss = torch.nn.functional.mse_loss(prediction.float(), target)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.4f}")
    if step % options.save_every == 0:
        accelerator.save_state(options.out / f"checkpoint-{step}")

if accelerator.is_main_process:
    (options.out / "final").mkdir(parents=True, exist_ok=True)
    if options.lokr:
        save_adapter([], [], options.out / "final")
    else:
        unet.save_pretrained(options.out / "final")
