"""An epoch of DPO on random text, with the reference's pass, beside trl's trainer on the peers' models."""

import contextlib
import importlib.util
import json
import math
import random
import string
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import transformers

import tinsmith
from tinsmith.bench.harness import NotMeasuredError, Request, Row, Table, check, in_subprocess
from tinsmith.bench.measuring import dtype_name, peaks
from tinsmith.bench.models import Workload, largest_that_fits
from tinsmith.bench.stacks import ADAPTED, RANK, Stack, prepare
from tinsmith.data.sources import read_source
from tinsmith.devices import release_cache, synchronize
from tinsmith.language.task import load_language_task
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import train, trainable_parameters
from tinsmith.training.schedule import Schedule

PAIRS = Workload("Llama-3-8B", 4, 2048, least_gib=20)  # a row is a pair: half of it the prompt, a quarter each answer
_PLAIN = "tinsmith, plain fine-tune on as many tokens"
STACKS = {
    "tinsmith": ADAPTED["tinsmith"],
    "tinsmith, its own attention kernel": ADAPTED["tinsmith, its own attention kernel"],
    _PLAIN: ADAPTED["tinsmith"],
    "trl + Liger": ADAPTED["peft + bitsandbytes + Liger"],
    "trl + Unsloth": ADAPTED["Unsloth"],
}
_RATE = 1e-5
_WARM_UP_STEPS = 2
_MOST_FIRST_LOSS_ERROR = 0.05


def run(request: Request) -> Iterator[Table]:
    workload, note = largest_that_fits(request.device, PAIRS)
    steps = request.steps or (8 if request.device.type == "cuda" else 2)

    def measure(name: str) -> Row:
        stack = STACKS[name]
        for package in (*stack.packages, *["trl"] * (stack.kernels != "tinsmith")):
            if not importlib.util.find_spec(package):
                raise NotMeasuredError(f"not installed ({package})")
        if not any(files.iterdir()):
            request.require_disk(sum(shape.numel() for shape in workload.shapes().values()) * request.dtype.itemsize)
            workload.save_random(files, request.device, request.dtype)
        epoch = Epoch(workload, files, scratch, request.device, request.dtype, steps)
        return in_subprocess(epoch.measure, name, importing=stack.kernels)

    with request.folder() as files, request.folder() as scratch:
        rows = request.rows(measure, {name: name for name in STACKS})
    shape = f"{steps * workload.rows} pairs of {workload.length // 2:,} shared and {workload.length // 4:,} own tokens"
    manner = f"{dtype_name(request.dtype)}, rank {RANK} on NF4, checkpointed, {workload.rows} a step"
    yield Table(f"An epoch of DPO on {workload.model} with the reference's pass: {shape}; {manner}", rows, note=note)


@dataclass
class Epoch:
    """Each stack warms up on a few pairs more. The model in `files` has a token for each byte."""

    workload: Workload
    files: Path
    scratch: Path
    device: torch.device
    dtype: torch.dtype
    steps: int

    def measure(self, name: str) -> Row:
        stack, self._row = STACKS[name], Row()
        with tinsmith.use_backend(stack.backend):
            losses = self._ours(name == _PLAIN) if stack.kernels == "tinsmith" else self._trls(stack)
        check(len(losses) == _WARM_UP_STEPS + self.steps, f"it took {len(losses)} steps")
        check(all(map(math.isfinite, losses)), "a loss is not finite")
        # The adapter starts at zero, so the model is its reference.
        check(name == _PLAIN or abs(losses[0] - math.log(2)) < _MOST_FIRST_LOSS_ERROR, f"its first loss is {losses[0]}")
        return self._row

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        release_cache(self.device)
        with peaks(self.device) as peak:
            synchronize(self.device)
            start = time.perf_counter()
            yield
            synchronize(self.device)
            seconds = time.perf_counter() - start
        self._row = Row(figures={"s": seconds, "rows/s": self.steps * self.workload.rows / seconds} | peak.figures())

    def _pairs(self, steps: int) -> list[dict[str, str]]:
        """Each text is a token short, for a BOS before the prompt and an EOS after an answer."""
        letters, quarter = random.Random(0), self.workload.length // 4
        sizes = {"prompt": 2 * quarter - 1, "chosen": quarter - 1, "rejected": quarter - 1}
        return [
            {key: "".join(letters.choices(string.ascii_letters, k=size)) for key, size in sizes.items()}
            for _ in range(steps * self.workload.rows)
        ]

    def _ours(self, is_plain: bool) -> list[float]:
        records, path = self._pairs(max(self.steps, _WARM_UP_STEPS)), self.scratch / "pairs.jsonl"
        if is_plain:
            records = [{"prompt": each["prompt"], "completion": each["chosen"] + each["rejected"]} for each in records]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        settings = Settings(str(self.files), path, objective="sft" if is_plain else "dpo", held_out=0, lr=_RATE)
        settings = replace(settings, method="lora", rank=RANK, quantize="nf4", activation_checkpointing="on")
        settings = replace(
            settings, batch_size=self.workload.rows, seq_len=self.workload.length, device=str(self.device)
        )
        task = load_language_task(settings, read_source(path, objective=settings.objective))
        optimizer, losses = make_optimizer(list(trainable_parameters(task).values()), settings), list[float]()
        for steps, clock in ((_WARM_UP_STEPS, contextlib.nullcontext()), (self.steps, self.timed())):
            schedule = Schedule(replace(settings, steps=steps), task.row_count())
            with clock:
                if task.baselines:
                    unknown = {name: torch.full_like(each, math.nan) for name, each in task.baselines.tensors.items()}
                    task.baselines.prepare(task, schedule.first_batches(), settings.batch_size, unknown)
                losses += [math.nan if each.loss is None else each.loss for each in train(task, optimizer, schedule)]
        return losses

    def _trls(self, stack: Stack) -> list[float]:
        """Each of its steps has the reference's pass, which runs with the adapter turned off."""
        clock, timed = contextlib.ExitStack(), self.timed()

        class Timer(transformers.TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                if state.global_step == _WARM_UP_STEPS:
                    clock.enter_context(timed)
                if state.global_step == state.max_steps:
                    clock.close()

        options: dict[str, Any] = {"learning_rate": _RATE, "num_train_epochs": 1, "logging_steps": 1}
        options |= {"per_device_train_batch_size": self.workload.rows, "max_length": self.workload.length}
        options["gradient_accumulation_steps"] = 1  # Unsloth's default is 2
        options |= {"bf16": self.dtype == torch.bfloat16, "use_cpu": self.device.type == "cpu"}
        options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "gradient_checkpointing": True}
        if stack.kernels == "unsloth":
            model, adapter = prepare(stack, self.workload, self.files, self.device, self.dtype, True), None
        else:
            options["use_liger_kernel"] = True
            nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            quantization = resolve_name("transformers:BitsAndBytesConfig")(**nf4, bnb_4bit_compute_dtype=self.dtype)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                self.files, dtype=self.dtype, quantization_config=quantization, device_map={"": self.device}
            )
            layers = list(self.workload.adapted)
            adapter = resolve_name("peft:LoraConfig")(r=RANK, lora_alpha=2 * RANK, target_modules=layers)
        with clock:
            trainer = resolve_name("trl:DPOTrainer")(
                model=model,
                args=resolve_name("trl:DPOConfig")(output_dir=str(self.scratch), **options),
                train_dataset=resolve_name("datasets:Dataset").from_list(self._pairs(_WARM_UP_STEPS + self.steps)),
                processing_class=transformers.AutoTokenizer.from_pretrained(self.files),
                peft_config=adapter,
                callbacks=[Timer()],
            )
            if "ref" in trainer.model.peft_config:  # trl's copy of an adapter that it is given, which would slow it
                trainer.model.delete_adapter("ref")
            trainer.train()
        return [float(each["loss"]) for each in trainer.state.log_history if "loss" in each]
