"""Peak memory, on the device and on the host, of `tinsmith finetune` with QLoRA, of resuming it and of exporting it.

    python benchmarks/adapter_run.py SCRATCH_FOLDER --model llama-8b --seq-len 8192

It writes a model with random weights and an export, each of the model's size in bf16, and removes them. Each command
runs in a process of its own, and prints a line of JSON for each of its phases and one for the whole.
"""

import argparse
import json
import multiprocessing
import random
import string
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from sys import stderr, stdout

import psutil
import torch
from adapter_step import ARCHITECTURES
from training_step import SIZES
from transformers import AutoModelForCausalLM, LlamaConfig

import tinsmith
from tinsmith import cli
from tinsmith.export.shards import write_shards
from tinsmith.integrations.from_scratch import open_config
from tinsmith.integrations.streaming import empty_model
from tinsmith.training import language, run, saving

PHASES = {
    "loading": (language, "build_model"),
    "restoring": (run, "restore"),
    "checkpointing": (saving.Saver, "save"),
    "saving": (language.LanguageTask, "save"),
}
SAMPLING_SECONDS = 0.005
ROWS = 12


class Meter:
    """The host's figure is the resident set, with the libraries and any mapped file."""

    def __init__(self) -> None:
        self._open: list[dict[str, int]] = []
        self._process = psutil.Process()
        threading.Thread(target=self._watch_host, daemon=True).start()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._read_device()
        before, started = self._process.memory_info().rss, time.perf_counter()
        self._open.append(peaks := {"allocated": 0, "reserved": 0, "host": before, "host_before": before})
        yield
        self._read_device()
        self._open.pop()
        figures = {f"{kind}_gib": round(size / 2**30, 2) for kind, size in peaks.items()}
        print(
            json.dumps({"phase": name, **figures, "seconds": round(time.perf_counter() - started)}),
            file=stdout,
            flush=True,
        )

    def _raise_to(self, kind: str, size: int) -> None:
        for peaks in list(self._open):
            peaks[kind] = max(peaks[kind], size)

    def _read_device(self) -> None:
        if torch.cuda.is_initialized():  # only CUDA's allocator records its peak
            self._raise_to("allocated", torch.cuda.max_memory_allocated())
            self._raise_to("reserved", torch.cuda.max_memory_reserved())
            torch.cuda.reset_peak_memory_stats()

    def _watch_host(self) -> None:
        while True:
            self._raise_to("host", self._process.memory_info().rss)
            time.sleep(SAMPLING_SECONDS)


def write_inputs(folder: Path, options: argparse.Namespace) -> None:
    sizes, others = ARCHITECTURES[options.model]
    config = LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), **others, max_position_embeddings=options.seq_len)
    config.save_pretrained(folder / "model")
    open_config(None).tokenizer.save_pretrained(folder / "model")  # a token for each byte
    blanks = dict(empty_model(AutoModelForCausalLM, config, torch.bfloat16).named_parameters())
    device = tinsmith.device(options.device)
    tensors = (
        (name, torch.empty_like(blank, device=device).normal_(float(blank.dim() == 1), config.initializer_range).cpu())
        for name, blank in blanks.items()
    )
    write_shards(folder / "model", tensors, sum(blank.nbytes for blank in blanks.values()))
    text = random.Random(0).choices(string.ascii_lowercase + " \n", k=ROWS * options.seq_len)
    (folder / "data.txt").write_text("".join(text))


def command(name: str, *words: object) -> None:
    meter = Meter()
    for phase, (owner, attribute) in PHASES.items():
        setattr(owner, attribute, meter.phase(f"{name}: {phase}")(getattr(owner, attribute)))
    with meter.phase(name), redirect_stdout(stderr):
        status = cli.main([str(word) for word in words])
    raise SystemExit(status)


def apart(function: Callable[..., None], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(
        target=function, args=arguments
    )
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", choices=ARCHITECTURES, default="llama-8b")
    parser.add_argument("--seq-len", type=int, default=8192)
    parser.add_argument("--device")
    options = parser.parse_args()
    device = ("--device", options.device) if options.device else ()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder, out = Path(scratch), Path(scratch, "run")
        apart(write_inputs, folder, options)
        inputs = ("--model", folder / "model", "--data", folder / "data.txt", "--seq-len", options.seq_len)
        method = ("--method", "lora", "--quantize", "nf4", "--batch-size", 1, "--activation-checkpointing", "on")
        apart(command, "finetune", "finetune", *inputs, *method, "--steps", 3, "--out", out, *device)
        apart(command, "resume", "finetune", "--resume", "--steps", 5, "--out", out, *device)
        apart(command, "export", "export", out, "--out", folder / "merged", *device)


if __name__ == "__main__":
    main()
