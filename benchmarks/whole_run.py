"""Peak memory, on the device and on the host, of `tinsmith finetune`, of resuming it, and of exporting an adapter.

    python benchmarks/whole_run.py SCRATCH_FOLDER --model llama-8b --seq-len 8192 --method lora --quantize nf4

Other options go to `finetune`. It writes a model with random weights and a run, and removes them. Each command runs in
a process of its own, and prints a line of JSON for each of its phases and one for the whole. The plan comes first.
"""

import argparse
import json
import multiprocessing
import random
import shutil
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
from stepping import add_workload, config_of
from transformers import AutoModelForCausalLM

import tinsmith
from tinsmith import cli
from tinsmith.export.shards import write_shards
from tinsmith.integrations.from_scratch import open_config
from tinsmith.integrations.streaming import empty_model
from tinsmith.training import run
from tinsmith.training.language import task as language
from tinsmith.training.storage import saving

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
    config = config_of(options)
    config.save_pretrained(folder / "model")
    open_config(None).tokenizer.save_pretrained(folder / "model")  # a token for each byte
    blanks = dict(empty_model(AutoModelForCausalLM, config, torch.bfloat16).named_parameters())
    device = tinsmith.device(options.device)
    tensors = (
        (name, torch.empty_like(blank, device=device).normal_(float(blank.dim() == 1), config.initializer_range).cpu())
        for name, blank in blanks.items()
    )
    write_shards(folder / "model", tensors, sum(blank.nbytes for blank in blanks.values()))
    text = random.Random(0).choices(string.ascii_lowercase + " \n", k=ROWS * options.batch_size * options.seq_len)
    (folder / "data.txt").write_text("".join(text))


def command(name: str, *words: object) -> None:
    meter = Meter()
    for phase, (owner, attribute) in PHASES.items():
        setattr(owner, attribute, meter.phase(f"{name}: {phase}")(getattr(owner, attribute)))
    with meter.phase(name), redirect_stdout(stderr):
        status = cli.main([str(word) for word in words])
    raise SystemExit(status)


def apart(function: Callable[..., None], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("scratch", type=Path)
    add_workload(parser, "llama-8b", batch_size=1, seq_len=8192)
    options, others = parser.parse_known_args()
    device = ("--device", options.device) if options.device else ()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder, out = Path(scratch), Path(scratch, "run")
        apart(write_inputs, folder, options)
        rows = ("--seq-len", options.seq_len, "--batch-size", options.batch_size)
        words = ("--model", folder / "model", "--data", folder / "data.txt", *rows, *device, *others)
        apart(command, "plan", "plan", *words)
        apart(command, "finetune", "finetune", *words, "--steps", options.steps, "--out", out)
        shutil.rmtree(out / "final")  # which, with one checkpoint only, spares the disk
        further = ("--steps", options.steps + 1, "--keep-checkpoints", 0)
        apart(command, "resume", "finetune", "--resume", *further, "--out", out, *device)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        print(json.dumps({"step_seconds": [round(step["seconds"], 2) for step in steps]}), flush=True)
        if (out / "final" / "adapter_config.json").exists():
            apart(command, "export", "export", out, "--out", folder / "merged", *device)


if __name__ == "__main__":
    main()
