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
from tinsmith.bench.diffusion.architectures import PARAMETERS, write_configurations
from tinsmith.bench.harness import NotMeasuredError, Request, Row, Table, check
from tinsmith.bench.measuring import peaks
from tinsmith.diffusion import components
from tinsmith.diffusion import model as training
from tinsmith.diffusion.families.base import Pipeline
from tinsmith.diffusion.pipeline import open_pipeline
from tinsmith.diffusion.task import DiffusionTask
from tinsmith.diffusion.workload import diffusion_workload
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
    weights = functools.partial(_RandomWeights, request.device)
    with (
        request.folder() as folder,
        mock.patch.object(components, "open_stored", weights),
        mock.patch.object(Pipeline, "weight_files", return_value=[]),
    ):
        model = write_configurations(architecture, folder / "model")
        pipeline = open_pipeline(str(model))
        count = sum(shape.numel() for shape in weights(pipeline, pipeline.denoiser).shapes.values())
        check(count == PARAMETERS[architecture], f"{architecture} has {count:,} parameters")
        with use_backend("native"), as_on_metal(), peaks(request.device) as peak:
            figures = work(request, model, options)
    return Row(figures=peak.figures() | figures)


class _RandomWeights:
    """Takes the place of a component's `StoredWeights`."""

    quantized: frozenset[str] = frozenset()
    paths: tuple[Path, ...] = ()

    def __init__(self, device: torch.device, pipeline: Pipeline, component: str) -> None:
        empty = pipeline.empty_component(component, torch.bfloat16)
        self.device, self.shapes = device, {name: parameter.shape for name, parameter in empty.named_parameters()}

    def read(self, key: str) -> torch.Tensor:
        values = torch.empty(self.shapes[key], dtype=torch.bfloat16, device=self.device)
        if values.dim() == 1:
            return values.fill_(key.endswith("weight"))
        return values.normal_(std=0.5 / math.sqrt(values[0].numel()))

    def read_onto(self, key: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return self.read(key).to(device, dtype)

    def unread(self, key: str) -> None:
        """No weight is joined from several, so transformers reads none itself."""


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
    workload, rows = diffusion_workload(settings, []), settings.batch_size
    loader = components.Loader(workload.pipeline, request.device, torch.bfloat16)
    with mock.patch.object(components, "patch_diffusion", id), mock.patch.object(training, "patch_diffusion", id):
        loaded = training.load_for_training(settings, loader)
    loaded.checkpoint_activations()
    inputs = workload.empty_inputs(loaded, rows, options["resolution"])
    for tensor in (inputs.noisy, inputs.crops, *(each for part in inputs.texts.values() for each in part.values())):
        tensor.normal_()
    inputs.timesteps.fill_(500)
    trained = [each for each in loaded.models.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(_STEPS):
            torch.autograd.backward(loss := loaded.summed_loss(inputs) / rows)
            optimizer.step()
            optimizer.zero_grad()
    check(math.isfinite(loss.item()), "its last loss is not finite")
    return {}
