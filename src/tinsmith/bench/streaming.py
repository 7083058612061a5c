"""Whole runs of LoRA on NF4 models that do not fit a 16 GB Mac: their memory, and how well their reading is hidden."""

import functools
import json
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from tinsmith import durable
from tinsmith.allocators import metal_share
from tinsmith.bench.harness import Request, Row, Table, check, gib, in_subprocess
from tinsmith.bench.measuring import peaks, seconds
from tinsmith.bench.models import Workload
from tinsmith.bench.whole_run import QLORA, lay_out
from tinsmith.models.files.folders import write_json
from tinsmith.models.files.tensor_files import save_tensors
from tinsmith.native import library
from tinsmith.nn.quantization import quantize
from tinsmith.nn.weight_stream import WeightStream, stream_of
from tinsmith.sizes import GIB, MIB
from tinsmith.training.loop import StepRecord, train
from tinsmith.training.task import Task

_WORKLOADS = (Workload("Qwen3-30B-A3B", 1, 2048), Workload("Llama-3-70B", 1, 2048))
_SMALL = Workload("SmolLM2-135M", 1, 256)  # for a CPU, where all of it streams
_LIMIT = {"memory_limit": f"{metal_share(16 * GIB) * 10 // GIB / 10}GB"}
_WARM_UPS = 1
_STEPS = 3
_WRITERS = 8


def run(request: Request) -> Iterator[Table]:
    is_small = request.device.type == "cpu"
    options = {"stream_weights": "on"} if is_small else _LIMIT
    workloads = {str(each): each for each in ((_SMALL,) if is_small else _WORKLOADS)}
    rows = request.rows(lambda each: in_subprocess(measure, request, each, options), workloads)
    manner = "all layers streamed" if is_small else f"--memory-limit {_LIMIT['memory_limit']}"
    yield Table(f"A whole run, LoRA on NF4, checkpointed, {manner}", rows)


def measure(request: Request, workload: Workload, memory: dict[str, str]) -> Row:
    """For a process of its own, which only runs the command.

    All layers are alike, so the first steps can do their arithmetic without reading. Each later step stands between
    two timings of its reading alone, since a disk's speed drifts.
    """
    timed = request.steps or _STEPS
    unread, visit, readings, traffic = _WARM_UPS + timed, library.ops()._weights_visit, list[float](), list[int]()

    def training(task: Task, *arguments: Any, **keywords: Any) -> Iterator[StepRecord]:
        check(stream := stream_of(task.model), "no layer streamed")
        assert stream is not None
        readings.append(seconds(read := functools.partial(_read, stream), request.device))
        reads, before = False, stream.traffic[0]
        with mock.patch.object(library.ops(), "_weights_visit", lambda *given: reads and visit(*given)):
            for record in train(task, *arguments, **keywords):
                if reads:
                    traffic.append(stream.traffic[0] - before)
                    readings.append(seconds(read, request.device))
                reads, before = record.step >= unread, stream.traffic[0]
                yield record

    with request.folder() as folder:
        options = QLORA | lay_out(folder, workload) | memory | {"held_out": 0}
        plan = in_subprocess(_prepare, request, workload, options)
        with mock.patch("tinsmith.training.run.train", training), peaks(request.device) as peak:
            request.tinsmith("finetune", **options, steps=unread + timed, out=folder / "run")
        records = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    check(not any(each["skipped"] for each in records), "a step was skipped")
    taken = [each["seconds"] for each in records]
    step, reading, arithmetic = map(statistics.median, (taken[unread:], readings, taken[_WARM_UPS:unread]))
    figures = {"s a step": step, "s reading alone": reading, "s arithmetic alone": arithmetic}
    figures |= {"x the longer": round(step / max(reading, arithmetic), 2)}
    figures |= {"GB read a step": round(statistics.median(traffic) / 1e9, 1)}
    figures |= peak.figures(with_host=True) | {"GiB in all": gib(peak.reserved + peak.host)}
    return Row(figures=figures | {"GiB planned": gib(plan["total_bytes"])})


def _read(stream: WeightStream) -> None:
    for block in range(len(stream)):
        stream.enter(block, backward=False)
    for block in reversed(range(len(stream))):
        stream.enter(block, backward=True)


def _prepare(request: Request, workload: Workload, options: dict[str, Any]) -> dict[str, Any]:
    """Writes a model that was saved as NF4, with the same random weights in each layer. Returns the run's plan."""
    model = quantize(replace(workload, layers=1).random_model(request.device, request.dtype), "nf4")
    state = {name: each.cpu() for name, each in model.state_dict().items() if name not in model.all_tied_weights_keys}
    layer = {name: state.pop(name) for name in list(state) if ".layers.0." in name}
    files = {"model.rest.safetensors": state}
    for index in range(workload.config().num_hidden_layers):
        files[f"model.{index}.safetensors"] = {
            name.replace(".0.", f".{index}.", 1): each for name, each in layer.items()
        }
    request.require_disk(sum(each.nbytes for tensors in files.values() for each in tensors.values()) + 512 * MIB)
    folder: Path = options["model"]
    write_json(
        folder / "model.safetensors.index.json", {"weight_map": {k: name for name in files for k in files[name]}}
    )

    def write(name: str) -> None:
        save_tensors(files[name], folder / name)
        durable.sync(folder / name)

    with ThreadPoolExecutor(_WRITERS) as pool:
        written = pool.map(write, files)
        plan = request.plan(**options)
        list(written)
    return plan
