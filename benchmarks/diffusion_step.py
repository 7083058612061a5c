"""The peak memory of fine-tuning real diffusion architectures with random weights, on a CUDA card.

    python benchmarks/diffusion_step.py sd21 sdxl flux-int8 flux-nf4 [--peer | --plan | --generate]

Tinsmith's figure is that of a whole `tinsmith finetune`, from encoding the pictures to the last grid, with its own
attention kernel in Metal's tiles. The peer is diffusers, peft and torch's AdamW, all in bf16, with attention that
stores its scores, as torch's does on a Mac. Both checkpoint their activations. `--plan` needs no card, and `--generate`
draws one picture and then eight.
"""

import argparse
import contextlib
import gc
import io
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from diffusion_architectures import PARAMETERS, write_configurations
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

import tinsmith
from tinsmith import cli
from tinsmith.integrations.diffusion import components, text
from tinsmith.integrations.diffusion.files import Pipeline, open_pipeline
from tinsmith.integrations.diffusion.latents import geometry_of
from tinsmith.native import library
from tinsmith.ops.attention.kernel import as_on_metal
from tinsmith.training.diffusion import model as diffusion_model
from tinsmith.training.diffusion.task import DiffusionTask
from tinsmith.training.settings import Settings

WORKLOADS = {
    "sd21": {"resolution": 768, "batch_size": 4},
    "sdxl": {"resolution": 1024, "batch_size": 1},
    "flux-int8": {"resolution": 1024, "batch_size": 1, "method": "lokr", "quantize": "int8"},
    "flux-nf4": {"resolution": 1024, "batch_size": 1, "method": "lokr", "quantize": "nf4"},
}
STEPS = 3
GIB = 2**30


class RandomWeights:
    """Stands in for a component's files."""

    packed: frozenset[str] = frozenset()

    def __init__(self, pipeline: Pipeline, component: str) -> None:
        empty = components.empty_component(pipeline, component, torch.bfloat16)
        self.shapes = {name: parameter.shape for name, parameter in empty.named_parameters()}

    def read(self, key: str) -> torch.Tensor:
        values = torch.empty(self.shapes[key], dtype=torch.bfloat16, device=tinsmith.device())
        if values.dim() == 1:
            return values.fill_(key.endswith("weight"))
        return values.normal_(std=0.5 / math.sqrt(values[0].numel()))

    def unread(self, key: str) -> None:
        """No weight is joined from several, so transformers reads none itself."""


def options(name: str, model: Path) -> list[str]:
    chosen = {"model": model, "dtype": "bf16", "activation_checkpointing": "on", "step_in_backward": "on"}
    return [f"--{key.replace('_', '-')}={value}" for key, value in (chosen | WORKLOADS[name]).items()]


def planned(name: str, model: Path) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(["plan", "--json", *options(name, model)])
    return {"planned_gib": json.loads(output.getvalue())["peak_bytes"] / GIB}


def ours(name: str, model: Path) -> dict[str, float]:
    photos, run = model.with_name("photos"), model.with_name("run")
    photos.mkdir()
    for index in range(WORKLOADS[name]["batch_size"]):
        pixels = np.random.default_rng(index).integers(0, 256, (1024, 1024, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(photos / f"{index}.jpg")
    words = [f"--data={photos}", f"--out={run}", f"--cache-dir={model.with_name('cache')}", f"--steps={STEPS}"]
    words += ["--caption=a dog", "--keep-checkpoints=0", "--sample-count=1", "--sample-steps=1", *options(name, model)]
    launches = library.ops()._launches("attention", "cuda")
    figures = {}

    def instead_of_saving(task: DiffusionTask, _: Path) -> None:
        figures["planned_gib"] = task.plan.choice.needs.peak / GIB
        figures["peak_of_steps_gib"] = torch.cuda.max_memory_allocated() / GIB

    with (
        tinsmith.use_backend("native"),
        as_on_metal(),
        mock.patch.object(DiffusionTask, "save", instead_of_saving),
    ):
        if cli.main(["finetune", *words]) != 0:
            raise SystemExit(f"{name} failed")
    return figures | {
        "attention_launches": library.ops()._launches("attention", "cuda") - launches,
        "last_loss": json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["loss"],
    }


def drawn(name: str, model: Path) -> dict[str, float]:
    figures = {}
    for count in (1, 8):
        words = [f"--model={model}", "--prompt=a dog", f"--count={count}", "--steps=1", f"--out={model.parent}"]
        with contextlib.redirect_stdout(io.StringIO()), tinsmith.use_backend("native"), as_on_metal():
            if cli.main(["generate", *words, f"--quantize={WORKLOADS[name].get('quantize', 'none')}"]) != 0:
                raise SystemExit(f"{name} failed")
        figures[f"peak_of_{count}_gib"] = torch.cuda.max_memory_allocated() / GIB
    return figures


def peer(name: str, model: Path) -> dict[str, float]:
    """peft's LoKr cannot train on packed weights, so Flux's stay in bf16."""
    settings = replace(Settings(str(model), model, **WORKLOADS[name]), quantize=None)
    pipeline, device, rows = open_pipeline(str(model)), tinsmith.device(), settings.batch_size
    with mock.patch.object(components, "patch"), mock.patch.object(diffusion_model, "patch"):
        held = diffusion_model.hold_for_training(settings, components.Loader(pipeline, device, torch.bfloat16))
    held.checkpoint_activations()
    latents = torch.randn(rows, *geometry_of(pipeline).latent_shape((settings.resolution,) * 2))
    texts = {}
    for encoder in pipeline.family.text_encoders:
        empty = text.empty_embedding(pipeline, encoder, torch.empty(rows, text.text_length(pipeline, encoder)))
        texts[encoder] = {key: tensor.normal_() for key, tensor in empty.items()}
    inputs = diffusion_model.Inputs(latents, torch.full((rows,), 500.0), torch.zeros(rows, 6), texts, latents)
    trained = [each for each in held.models.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(STEPS):
            (loss := held.summed_loss(inputs) / rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {"last_loss": loss.item()}


def measure(name: str, way) -> dict[str, float]:
    architecture = name.partition("-")[0]
    with tempfile.TemporaryDirectory() as scratch:
        model = write_configurations(architecture, Path(scratch, "model"))
        pipeline = open_pipeline(str(model))
        count = sum(shape.numel() for shape in RandomWeights(pipeline, pipeline.family.denoiser).shapes.values())
        if count != PARAMETERS[architecture]:
            raise SystemExit(f"{architecture} has {count:,} parameters, not {PARAMETERS[architecture]:,}")
        if way is planned:
            return planned(name, model)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with (
            mock.patch.object(components, "open_stored", RandomWeights),
            mock.patch.object(Pipeline, "weight_files", return_value=[]),
        ):
            figures = way(name, model)
    peaks = {"peak_gib": torch.cuda.max_memory_allocated(), "reserved_gib": torch.cuda.max_memory_reserved()}
    return {key: size / GIB for key, size in peaks.items()} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--peer", dest="way", action="store_const", const=peer, default=ours)
    parser.add_argument("--plan", dest="way", action="store_const", const=planned)
    parser.add_argument("--generate", dest="way", action="store_const", const=drawn)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        figures = {key: round(value, 3) for key, value in measure(name, arguments.way).items()}
        print(json.dumps({"workload": name, "way": arguments.way.__name__, **figures}), flush=True)


if __name__ == "__main__":
    main()
