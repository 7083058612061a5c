"""Peak memory of fine-tuning real diffusion architectures with random weights, and of sampling with one."""

import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinsmith.backends import use_backend
from tinsmith.bench.diffusion.random_models import random_pipeline, step_inputs
from tinsmith.bench.harness import NotMeasuredError, Request, Row, Table, check
from tinsmith.bench.measuring import peaks
from tinsmith.diffusion import components
from tinsmith.diffusion.task import DiffusionTask
from tinsmith.ops.attention.kernel import as_on_metal
from tinsmith.runs.settings import Settings
from tinsmith.sizes import GIB

_STEPS = 3
_DEVICES = ("cuda", "mps")
_SD, _XL = {"resolution": 768, "batch_size": 4}, {"resolution": 1024, "batch_size": 1}
_LOKR = _XL | {"method": "lokr"}
# The architecture, the GiB that a device needs, what is done, and with which options.
_Case = tuple[str, int, Callable[..., dict[str, float]], dict[str, Any]]


def run(request: Request) -> Iterator[Table]:
    if request.device.type not in _DEVICES:
        raise NotMeasuredError("skipped: at these sizes it needs a GPU")
    cases: dict[str, _Case] = {
        "SD 2.1 in full, 4 x 768 px: tinsmith": ("sd21", 7, _finetune, _SD),
        "SD 2.1: diffusers": ("sd21", 36, _peer, _SD),
        "SDXL in full, 1,024 px: tinsmith": ("sdxl", 12, _finetune, _XL),
        "SDXL: diffusers": ("sdxl", 25, _peer, _XL),
        "Flux, LoKr on int8, 1,024 px: tinsmith": ("flux", 17, _finetune, _LOKR | {"quantize": "int8"}),
        "Flux, LoKr on NF4: tinsmith": ("flux", 10, _finetune, _LOKR | {"quantize": "nf4"}),
        "Flux, LoKr on bf16: diffusers + peft": ("flux", 36, _peer, _LOKR),  # it cannot train on quantized weights
        "SDXL, sampling 1: tinsmith": ("sdxl", 7, _generate, {"count": 1}),
        "SDXL, sampling 8: tinsmith": ("sdxl", 7, _generate, {"count": 8}),
    }
    components.silence_logging()
    yield Table("Diffusion models, bf16, checkpointed", request.rows(functools.partial(_measure, request), cases))


def _measure(request: Request, case: _Case) -> Row:
    architecture, least_gib, work, options = case
    request.require_memory(least_gib * GIB)
    with (
        request.folder() as folder,
        random_pipeline(architecture, folder / "model", request.device) as model,
        use_backend("native"),
        as_on_metal(),
        peaks(request.device) as peak,
    ):
        figures = work(request, model, options)
    return Row(figures=peak.figures() | figures)


def _finetune(request: Request, model: Path, options: dict[str, Any]) -> dict[str, float]:
    """From encoding the images to the last grid."""
    photos, out = model.with_name("photos"), model.with_name("run")
    photos.mkdir()
    for index in range(options["batch_size"]):
        Image.effect_noise((options["resolution"],) * 2, 64).save(photos / f"{index}.jpg")
    options = {"method": "full"} | options
    options = options | {"model": model, "dtype": "bf16", "activation_checkpointing": "on", "step_in_backward": "on"}
    data = {"data": photos, "caption": "a dog", "cache_dir": model.with_name("cache"), "sample_count": 1}
    brief = {"steps": _STEPS, "sample_steps": 1, "keep_checkpoints": 0, "eval_every": 0}
    with mock.patch.object(DiffusionTask, "save"):
        request.tinsmith("finetune", **options, **data, **brief, out=out)
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    check(not last["skipped"], "its last loss is not finite")
    return request.planned(**options)


def _generate(request: Request, model: Path, options: dict[str, Any]) -> dict[str, float]:
    request.tinsmith("generate", model=model, prompt="a dog", steps=1, out=model.with_name("images"), **options)
    return {}


def _peer(request: Request, model: Path, options: dict[str, Any]) -> dict[str, float]:
    """With torch's AdamW, and attention that stores its scores, as torch's does on a Mac."""
    settings = Settings(str(model), model, **options)
    (loaded, inputs), rows = step_inputs(settings, request.device, patched=False), settings.batch_size
    trained = [each for each in loaded.models.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(_STEPS):
            torch.autograd.backward(loss := loaded.summed_loss(inputs) / rows)
            optimizer.step()
            optimizer.zero_grad()
    check(math.isfinite(loss.item()), "its last loss is not finite")
    return {}
