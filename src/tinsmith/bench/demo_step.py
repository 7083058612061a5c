"""The demo's steps beside a plain loop on the same rows. They take turns, so a busy host slows all alike."""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.data.dataset import encoder_for, load_dataset
from tinsmith.data.rows.lengths import row_lengths
from tinsmith.data.rows.store import IGNORED
from tinsmith.data.sources import read_source
from tinsmith.devices import synchronize
from tinsmith.language.task import load_language_task
from tinsmith.models.opening import open_model
from tinsmith.precision import Precision
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.training.loop import train, trainable_parameters
from tinsmith.training.schedule import Schedule

_STEPS = 18
_WARM_UPS = 2
_MOST_ERROR = 0.02


def run(request: Request) -> Iterator[Table]:
    steps = request.steps or _STEPS
    settings = replace(request.demo, epochs=None, steps=_WARM_UPS + steps)
    task = load_language_task(settings, read_source(settings.data))
    schedule = Schedule(settings, task.row_count())
    peers = {"transformers + torch's AdamW": None, "transformers + torch's AdamW, clipping": settings.clipping_norm}
    loops = {name: _plain_steps(schedule, task.precision, norm) for name, norm in peers.items() if request.wants(name)}
    times: dict[str, list[float]] = {name: [] for name in ("tinsmith, 8-bit, clipping", *loops)}
    tokens = []
    for record in train(task, make_optimizer(list(trainable_parameters(task).values()), settings), schedule):
        theirs = [next(loop) for loop in loops.values()]
        losses, seconds = zip((record.loss or math.nan, record.seconds), *theirs, strict=True)
        if record.step == 1:
            check(all(abs(each / losses[0] - 1) < _MOST_ERROR for each in losses), f"the first losses are {losses}")
        elif record.step > _WARM_UPS:
            tokens.append(record.tokens)
            for each, taken in zip(times.values(), seconds, strict=True):
                each.append(taken)
    rows = []
    for name, each in times.items():
        speed = statistics.median(count / taken for count, taken in zip(tokens, each, strict=True))
        rows.append(Row(name, statistics.median(each) * 1e3, figures={"tokens/s": speed}))
    batch = f"{settings.batch_size} rows with {statistics.mean(tokens):.0f} tokens in all"
    yield Table(f"The demo's step, {task.precision.name}, {settings.model}, {batch}; the median of {steps}", rows)


def _plain_steps(schedule: Schedule, precision: Precision, max_norm: float | None) -> Iterator[tuple[float, float]]:
    """Each one's loss and time. Rows are padded on the right to the longest, and so need no mask."""
    settings, files = schedule.settings, open_model(schedule.settings.model)
    source, lengths = read_source(settings.data), row_lengths(None, files.context_length, settings.model)
    dataset = load_dataset(source, encoder_for(source, files.tokenizer, files.stop_ids), lengths)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model: torch.nn.Module = load(settings.model, dtype=precision.dtype, local_files_only=files.repository.cached_only)
    optimizer = torch.optim.AdamW(model.to(precision.device).train().parameters(), weight_decay=0, fused=True)
    for step in range(1, schedule.steps + 1):
        started = time.perf_counter()
        optimizer.param_groups[0]["lr"] = schedule.learning_rate(step)
        examples = [dataset.train.example(row) for row in schedule.batches(step)[0]]
        tokens = pad_sequence([torch.tensor(each.tokens).long() for each in examples], batch_first=True)
        labels = tokens.where(pad_sequence([torch.tensor(each.trained) for each in examples], True), IGNORED)
        loss = model(input_ids=tokens.to(precision.device), labels=labels.to(precision.device), use_cache=False).loss
        loss.backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
        synchronize(precision.device)
        yield loss.item(), time.perf_counter() - started
