"""Held-out loss of a small Llama that learns Python from scratch, and then English at a fine-tune's low rate.

The model is plain torch, with bf16 matmuls and an fp32 residual stream, so that only the optimizer and the dtype
of the stored weights differ. Every fine-tune starts from its seed's fp32 model.
"""

import functools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer
from torch import Tensor, nn
from torch.nn import functional

from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.errors import UsageError
from tinsmith.optim import Adafactor, AdamW
from tinsmith.optim.int8 import as_int8

_PACKAGES = Path(torch.__file__).parents[1]
_SEEDS = 3
_HEAD_WIDTH = 64
_SCRATCH_RATE, _TUNING_RATE = 1e-3, 2e-5
_HELD_OUT_SHARE, _HELD_OUT_BATCHES = 0.05, 40
_FILE_CHARACTERS, _PASSAGE_LINES = 20_000, 20
_REFERENCE = "torch, fp32"
_LEAN = ("Adafactor, bf16", "Adafactor, int8")
_ADAMW = {_REFERENCE: None, "tinsmith 8-bit, bf16": 8, "tinsmith 4-bit, bf16": 4, "torch, bf16": None}  # and its bits
_LONG_STEPS, _LONG_ROWS, _LONG_RATES = 5000, 2, (2e-5, 6e-5, 2e-4)
_Loss = Callable[[list[Tensor], Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _Size:
    width: int
    mlp: int
    layers: int
    vocab_size: int
    rows: int
    length: int
    steps: int  # from scratch; the fine-tune takes a fifth as many
    files: int

    def shapes(self) -> list[tuple[int, int]]:
        layer = [(3 * self.width, self.width), (self.width,) * 2, (2 * self.mlp, self.width), (self.width, self.mlp)]
        return [(self.vocab_size, self.width)] * 2 + layer * self.layers

    def random_weights(self, seed: int, device: torch.device) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [0.02 * torch.randn(shape, generator=generator).to(device) for shape in self.shapes()]


_FULL = _Size(width=384, mlp=1024, layers=6, vocab_size=8192, rows=32, length=256, steps=2000, files=9000)
_SMALL = _Size(width=128, mlp=256, layers=2, vocab_size=1024, rows=8, length=64, steps=400, files=200)


def run(request: Request) -> Iterator[Table]:
    size = _FULL if request.device.type == "cuda" else _SMALL
    steps, count = request.steps or size.steps, sum(map(math.prod, size.shapes()))
    note = "" if size is _FULL else "Scaled down for this device from 17M parameters."
    code, english = (each.to(request.device) for each in _corpora(request.text(), size))
    loss_of = torch.compile(_loss, dynamic=False) if size is _FULL else _loss  # or a card would wait for its host
    train = functools.partial(_train, loss_of, size)
    names = [name for name in _ADAMW if name == _REFERENCE or request.wants(name)]
    tables = []
    for seed in range(_SEEDS):
        start = size.random_weights(seed, request.device)
        base: list[Tensor] = []
        rows = []
        for name in names:
            weights, (scratch,) = train(name, start, [code], steps, _SCRATCH_RATE, seed)
            check(scratch < math.log(size.vocab_size), f"{name} has learnt nothing: its loss is {scratch:.4g}")
            base = base or weights
            _, (tuned,) = train(name, base, [english], max(steps // 5, 1), _TUNING_RATE, seed)
            rows.append(Row(name, figures={"from scratch": scratch, "fine-tuned": tuned}))
        tables.append(rows)
        title = f"Held-out loss, {count / 1e6:.2g}M parameters, {steps:,} steps of {size.rows} x {size.length} tokens"
        yield Table(f"{title}, seed {seed}", rows, f"seed {seed}", note)
    gaps = [Row(name) for name in names[1:]]
    for index, row in enumerate(gaps, 1):
        for phase in ("from scratch", "fine-tuned"):
            mean = statistics.mean(rows[index].figures[phase] - rows[0].figures[phase] for rows in tables)
            row.figures[phase] = round(mean, 4)
    yield Table(f"{title}, less fp32's; the mean of {_SEEDS} seeds", gaps, "mean, less fp32's", note)


def tune_long(request: Request) -> Iterator[Table]:
    """The rounding noise of int8 weights grows with the steps. A step has few rows, so that the text lasts."""
    size, steps = _FULL if request.device.type == "cuda" else _SMALL, request.steps or _LONG_STEPS
    code, english = (each.to(request.device) for each in _corpora(request.text(), size))
    loss_of = torch.compile(_loss, dynamic=False) if size is _FULL else _loss
    base, _ = _train(
        loss_of, size, _REFERENCE, size.random_weights(0, request.device), [code], size.steps, _SCRATCH_RATE, 0
    )
    few = replace(size, rows=_LONG_ROWS)

    def measure(way: tuple[str, float]) -> Row:
        _, losses = _train(loss_of, few, way[0], base, [english, code], steps, way[1], 0, scored_rows=size.rows)
        return Row(figures=dict(zip(("English", "Python"), losses, strict=True)))

    ways = {f"{name}, {rate:g}": (name, rate) for name in (_REFERENCE, *_LEAN) for rate in _LONG_RATES}
    yield Table(
        f"Held-out loss after {steps:,} steps of {few.rows} x {size.length} tokens", request.rows(measure, ways)
    )


def _corpora(english: str, size: _Size) -> tuple[Tensor, Tensor]:
    """The Python is that of the packages beside torch, so losses compare only within one environment."""
    paths, lines = sorted(_PACKAGES.rglob("*.py")), english.split("\n")
    chosen = random.Random(0).sample(paths, min(size.files, len(paths)))
    sources = [path.read_text("utf-8", "ignore")[:_FILE_CHARACTERS] for path in chosen]
    passages = ["\n".join(lines[at : at + _PASSAGE_LINES]) for at in range(0, len(lines), _PASSAGE_LINES)]
    random.Random(0).shuffle(passages)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(iter(sources[: size.files // 9] + passages), size.vocab_size, show_progress=False)
    code, text = (
        torch.from_numpy(np.concatenate([np.array(each.ids, np.int64) for each in tokenizer.encode_batch(texts)]))
        for texts in (sources, passages)
    )
    if len(text) < (least := round(2 * size.length / _HELD_OUT_SHARE)):
        raise UsageError(f"--data has {len(text):,} tokens, and this needs {least:,}", "give it more text")
    return code, text


def _train(
    loss_of: _Loss,
    size: _Size,
    name: str,
    start: list[Tensor],
    corpora: list[Tensor],
    steps: int,
    rate: float,
    seed: int,
    scored_rows: int | None = None,
) -> tuple[list[Tensor], list[float]]:
    """On the first of the corpora. Returns the weights, and the held-out loss on each."""
    dtype, device = torch.float32 if name == _REFERENCE else torch.bfloat16, start[0].device
    weights: list[Tensor] = [nn.Parameter(each.bfloat16().to(dtype, copy=True)) for each in start]
    if name.endswith("int8"):  # as in a run, the embedding and the head stay as they are
        weights[2:] = map(as_int8, weights[2:])
    if name in _LEAN:
        optimizer: torch.optim.Optimizer = Adafactor(weights, weight_decay=0.01, seed=seed)
    else:
        bits = _ADAMW[name]
        optimizer = AdamW(weights, state_bits=bits, seed=seed) if bits else torch.optim.AdamW(weights, fused=True)
    parts = [each.tensor_split([round(len(each) * (1 - _HELD_OUT_SHARE))]) for each in corpora]
    positions = torch.arange(size.length + 1, device=device)
    angles = positions[:-1, None] * 1e4 ** -torch.linspace(0, 1, _HEAD_WIDTH // 2, device=device)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def losses(part: Tensor, count: int, rows: int, order: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(order)
        firsts = torch.randint(len(part) - size.length, (count, rows, 1), generator=generator)
        for first in firsts.to(device):
            # As copies, weights of any kind are plain tensors, for which the loss is compiled once.
            yield loss_of([each.to(torch.bfloat16, copy=True) for each in weights], part[first + positions], cos, sin)

    for step, loss in enumerate(losses(parts[0][0], steps, size.rows, seed)):
        warming, cooling = 20 * (step + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps)
        optimizer.param_groups[0]["lr"] = rate * min(warming, cooling)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    # Gradients stay on, or the loss would be compiled a second time.
    scored = (losses(part, _HELD_OUT_BATCHES, scored_rows or size.rows, _SEEDS) for _, part in parts)
    return [each.detach() for each in weights], [statistics.mean(loss.item() for loss in each) for each in scored]


def _loss(weights: list[Tensor], tokens: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def normed(stream: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(functional.rms_norm(stream, stream.shape[-1:]).bfloat16(), weight)

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    embedding, head, *layers = weights
    stream = functional.embedding(tokens[:, :-1], embedding).float()
    for at in range(0, len(layers), 4):
        into_attention, from_attention, into_mlp, from_mlp = layers[at : at + 4]
        q, k, v = normed(stream, into_attention).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2).chunk(3, 1)
        attended = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        stream = stream + functional.linear(attended.transpose(1, 2).flatten(2), from_attention)
        gate, up = normed(stream, into_mlp).chunk(2, -1)
        stream = stream + functional.linear(functional.silu(gate) * up, from_mlp)
    return functional.cross_entropy(normed(stream, head).float().flatten(0, 1), tokens[:, 1:].flatten())
