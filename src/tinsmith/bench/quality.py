"""What fine-tuning and quantization do to the loss of a pretrained model."""

import copy
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import torch
import transformers
from torch import nn

from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.bench.measuring import dtype_name
from tinsmith.data.dataset import HELD_OUT_TOKENS
from tinsmith.data.sources import read_source
from tinsmith.errors import UsageError
from tinsmith.language.task import load_language_task
from tinsmith.models.loading import load_weights
from tinsmith.models.opening import open_model
from tinsmith.nn.quantization import quantizable_layers, quantize, weight_of
from tinsmith.nn.quantized import QuantizedLinear
from tinsmith.runs.optimizers import make_optimizer
from tinsmith.runs.settings import Settings
from tinsmith.training.loop import held_out_loss, train, trainable_parameters
from tinsmith.training.schedule import Schedule

# The weights' dtype, and the bits of Tinsmith's state or None for torch's AdamW.
VARIANTS: dict[str, tuple[str, int | None]] = {
    "torch-fp32": ("fp32", None),
    "torch-bf16": ("bf16", None),
    "tinsmith-8bit": ("bf16", 8),
    "tinsmith-4bit": ("bf16", 4),
}

_TEXT = "What is the capital of France? The capital of France is Paris, which lies on the Seine."

_WINDOW = 1024
_WINDOWS = 16
_SCHEMES = {"unquantized": "none", "tinsmith int8": "int8", "tinsmith nf4": "nf4", "bitsandbytes nf4": "peer"}


def optimizers(request: Request) -> Iterator[Table]:
    """Held-out loss after the loop of `tinsmith finetune`. All variants see the same batches, rates and clipping."""
    files, steps = open_model(request.demo.model), request.steps or 200
    for path, source in [(path, read_source(path)) for path in request.data]:
        case, length = ("conversations", 256) if source.stats.has_answers else ("text", 128)
        length = min(length, files.context_length or length)
        settings = Settings(files.location, path, steps=steps, batch_size=2, seq_len=length, device=str(request.device))
        rows = request.rows(functools.partial(_row, settings), {name: name for name in VARIANTS})
        yield Table(f"Held-out loss of {files.location} on {path.name}, before and after {steps} steps", rows, case)


def _row(settings: Settings, variant: str) -> Row:
    result = measure(variant, settings)
    check(result["held_out_after"] is not None, "its held-out loss is not finite")
    return Row(figures={"loss before": result["held_out_before"], "loss after": result["held_out_after"]})


def torch_adamw(parameters: list[nn.Parameter], settings: Settings) -> torch.optim.Optimizer:
    """With the run's clipping."""

    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, settings.clipping_norm or math.inf)

    optimizer = torch.optim.AdamW(parameters, lr=settings.lr, weight_decay=0.0, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def measure(variant: str, settings: Settings, held_out_tokens: int = HELD_OUT_TOKENS) -> dict[str, Any]:
    dtype, bits = VARIANTS[variant]
    settings = replace(settings, dtype=dtype, state_bits=bits or (32 if dtype == "fp32" else 16))
    task = load_language_task(settings, read_source(settings.data), held_out_tokens)
    parameters = list(trainable_parameters(task).values())
    optimizer = (make_optimizer if bits else torch_adamw)(parameters, settings)
    before = held_out_loss(task, settings.batch_size)
    check(before is not None, "nothing is held out, or its loss is not finite; give --data more")
    records = list(train(task, optimizer, Schedule(settings, task.row_count())))
    state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    held_out = range(task.row_count(held_out=True))
    return {
        "held_out_before": before,
        "held_out_after": held_out_loss(task, settings.batch_size),
        "state_bytes_per_parameter": sum(each.nbytes for each in state) / sum(each.numel() for each in parameters),
        "held_out_targets": task.batch(held_out, held_out=True).target_count if held_out else 0,
        "trained_tokens": sum(record.tokens for record in records),
        "skipped_steps": sum(record.skipped for record in records),
        "precision": str(task.precision),
    }


def adapters(request: Request) -> Iterator[Table]:
    """What LoRA and LoKr learn on NF4 weights, and how far each export is from plain peft on those weights in fp32."""
    import peft  # it takes seconds

    files, steps = open_model(request.demo.model), request.steps or 20
    if len(request.data) > 1:
        raise UsageError("adapters takes one --data", "give the others to another command")
    read_source(request.data[0])  # so that a mistake in it is told as one
    tokens = files.tokenizer(_TEXT, return_tensors="pt").input_ids

    @torch.no_grad()
    def logits(model: Any) -> Any:
        return model.eval()(tokens).logits[0]

    for method in ("lora", "lokr"):
        with request.folder() as folder:
            options = {"model": files.location, "data": request.data[0], "dtype": "bf16", "keep_checkpoints": 0}
            request.tinsmith("finetune", **options, method=method, quantize="nf4", steps=steps, out=folder / "run")
            summary = json.loads((folder / "run" / "summary.json").read_text())
            base = load_weights(files, torch.bfloat16, torch.device("cpu"), "nf4")
            for layer in base.modules():
                if isinstance(layer, QuantizedLinear):
                    layer.dequantize_()
            found = {"no adapter": logits(base.float())}
            expected = logits(peft.PeftModel.from_pretrained(base, folder / "run" / "final"))
            for dtype in ("bf16", "f32"):
                request.tinsmith("export", folder / "run", dtype=dtype, quantize="nf4", out=folder / dtype)
                exported = transformers.AutoModelForCausalLM.from_pretrained(folder / dtype, dtype=torch.float32)
                found[f"exported in {dtype}"] = logits(exported)
        losses = {f"{moment} training": summary[f"held_out_loss_{moment}"] for moment in ("before", "after")}
        check(None not in losses.values(), "nothing is held out, or its loss is not finite")
        rows = [Row(name, figures={"held-out loss": loss}) for name, loss in losses.items()]
        rows += [Row(name, figures=_distance(each, expected)) for name, each in found.items()]
        yield Table(f"{steps} steps of {method} on {files.location} as NF4", rows, method)


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    wanted, got = expected.double().log_softmax(1), logits.double().log_softmax(1)
    divergence = (wanted.exp() * (wanted - got)).sum(1).mean()
    return {"largest difference of a logit": float((logits - expected).abs().max()), "mean KL": float(divergence)}


def perplexity(request: Request) -> Iterator[Table]:
    """With the linear layers quantized, by Tinsmith and by bitsandbytes."""
    files, dtype = open_model(request.demo.model), request.dtype
    tokens = torch.tensor(files.tokenizer(request.text(), verbose=False).input_ids)
    length = min(_WINDOW, files.context_length or _WINDOW)
    if (whole := len(tokens) // length) == 0:
        raise UsageError(f"--data has {len(tokens)} tokens, and a window takes {length}", "give it more text")
    count = min(request.steps or _WINDOWS, whole)
    windows = tokens[: whole * length].view(whole, 1, length)[torch.arange(count) * whole // count].to(request.device)
    original = load_weights(files, dtype, request.device)

    @torch.no_grad()
    def measure(scheme: str) -> Row:
        model = copy.deepcopy(original)
        layers = quantizable_layers(model).values()
        weights = sum(weight_of(layer).numel() for layer in layers)
        if scheme == "none":
            stored = weights * dtype.itemsize
        elif scheme == "peer":
            stored = sum(map(_round_as_peer, layers))
        else:
            quantize(model, scheme)
            stored = sum(layer.get_buffer("quantized").nbytes for layer in layers)
        loss = sum(float(model(window, labels=window, use_cache=False).loss) for window in windows) / count
        return Row(figures={"bits a weight": 8 * stored / weights, "perplexity": math.exp(loss)})

    case = f"{files.location.rpartition('/')[2]}, {count} windows"
    yield Table(f"Perplexity, {dtype_name(dtype)}, {case} of {length:,} tokens", request.rows(measure, _SCHEMES), case)


def _round_as_peer(layer: nn.Module) -> int:
    """Gives it the values that bitsandbytes' NF4 would compute with, and returns the bytes that they take there."""
    peer, weight = resolve_name("bitsandbytes:functional"), weight_of(layer)
    codes, state = peer.quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4", compress_statistics=True)
    weight.copy_(peer.dequantize_4bit(codes, state))
    return int(codes.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes)
