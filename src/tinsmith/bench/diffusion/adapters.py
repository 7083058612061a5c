"""LoRA on the large image transformers: whole runs within a Mac's memory, and a step beside diffusers with peft."""

import functools
import json
import math
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image

from tinsmith.allocators import OVERHEADS, configure_allocators, metal_share
from tinsmith.bench.diffusion.random_models import CAPTION, random_pipeline, step_inputs
from tinsmith.bench.harness import NotMeasuredError, Request, Row, Table, check, gib, in_subprocess
from tinsmith.bench.measuring import peaks, seconds
from tinsmith.diffusion import components, task
from tinsmith.planning.plan import fit
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.settings import Settings
from tinsmith.sizes import GIB, MIB

_DEVICES = ("cuda", "mps")
_SIDE = 1024
_STEPS, _WARM_UPS = 3, 2  # the second step still checks the blocks' tapes
_TITLES = {"klein": "FLUX.2 klein 4B", "z_image": "Z-Image", "flux": "FLUX.1", "qwen_image": "Qwen-Image"}
# The architecture, its quantization, and the Mac's memory in GiB.
_RUNS = (
    ("klein", "none", 16),
    ("klein", "int8", 16),
    ("z_image", "int8", 16),
    ("flux", "int8", 16),
    ("qwen_image", "int8", 24),
)


def run(request: Request) -> Iterator[Table]:
    if request.device.type not in _DEVICES:
        raise NotMeasuredError("skipped: at these sizes it needs a GPU")
    runs = {f"{_TITLES[each[0]]}, {each[1].replace('none', 'bf16')}, {each[2]} GB": each for each in _RUNS}
    rows = request.rows(lambda each: in_subprocess(whole_run, request, *each), runs)
    yield Table(f"Whole runs of LoRA at {_SIDE:,} pixels", rows, "runs")
    steps = {f"{title}: tinsmith, and diffusers + peft": name for name, title in _TITLES.items()}
    rows = request.rows(functools.partial(_compare, request), steps)
    yield Table(f"A step of LoRA at {_SIDE:,} pixels, bf16, every block recomputed", rows, "steps")


def whole_run(request: Request, architecture: str, quantize: str, mac: int) -> Row:
    """For a process of its own. A card's allocator gets what the host's process leaves of the Mac's share."""
    configure_allocators(limit := metal_share(mac * GIB))
    if request.device.type == "cuda":
        whole = torch.cuda.get_device_properties(request.device).total_memory
        on_host = OVERHEADS["cuda"].process + OVERHEADS["cuda"].convolutions
        torch.cuda.set_per_process_memory_fraction((limit - on_host) / whole)
    with (
        request.folder() as folder,
        mock.patch.dict(os.environ, TINSMITH_CACHE_DIR=str(folder / "cache")),
        random_pipeline(architecture, folder / "model", request.device) as model,
    ):
        (photos := folder / "photos").mkdir()
        for index in range(2):
            Image.effect_noise((_SIDE, _SIDE), 64).save(photos / f"{index}.jpg")
        options = {"model": model, "data": photos, "caption": CAPTION, "resolution": _SIDE, "dtype": "bf16"}
        options |= {"quantize": quantize, "memory_limit": f"{limit // MIB}MB", "held_out_images": 0}
        brief = {"steps": _WARM_UPS + (request.steps or _STEPS), "sample_count": 1, "sample_steps": 2}
        with mock.patch.object(task, "fit", wraps=fit) as fitted, peaks(request.device) as peak:
            request.tinsmith("finetune", **options, **brief, out=folder / "run")
        records = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    choice = fitted.call_args.args[0].choice
    check(not any(each["skipped"] for each in records), "a step was skipped")
    figures = {"s a step": statistics.median(each["seconds"] for each in records[_WARM_UPS:])}
    figures |= {"GiB reserved": gib(peak.reserved), "GiB on the host": gib(peak.host)}
    figures |= {"GiB in all": gib(peak.reserved + peak.host), "GiB planned": gib(choice.needs.total)}
    return Row(figures=figures | {"blocks streamed": choice.stream.layers})


def _compare(request: Request, architecture: str) -> Row:
    components.silence_logging()
    taken = []
    for is_ours in (True, False):
        with ExitStack() as stack:
            folder = stack.enter_context(request.folder())
            model = stack.enter_context(random_pipeline(architecture, folder, request.device, repeats=True))
            taken.append(_time(request, _step(request, model, is_ours)))
    return Row(figures={"s, tinsmith": taken[0], "s, diffusers + peft": taken[1], "x": round(taken[1] / taken[0], 2)})


def _time(request: Request, step: Callable[[], float]) -> float:
    check(all(math.isfinite(step()) for _ in range(_WARM_UPS)), "its loss or its gradient is not finite")
    return statistics.median(seconds(step, request.device) for _ in range(request.steps or _STEPS))


def _step(request: Request, model: Path, is_ours: bool) -> Callable[[], float]:
    """Both have the same adapter and clip its gradients. The peer has torch's fused AdamW."""
    settings = Settings(str(model), model, method="lora", resolution=_SIDE, batch_size=1)
    loaded, inputs = step_inputs(settings, request.device, patched=is_ours)
    trained = [each for each in loaded.models.parameters() if each.requires_grad]
    optimizer: Any = make_optimizer(trained, settings) if is_ours else torch.optim.AdamW(trained, 1e-4, fused=True)

    def step() -> float:
        torch.autograd.backward(loss := loaded.summed_loss(inputs))
        norm = None if is_ours else torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item() + (optimizer.last_grad_norm if norm is None else norm))

    return step
