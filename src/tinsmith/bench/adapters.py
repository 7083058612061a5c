"""What LoRA and LoKr learn on NF4 weights, and how far each export is from plain peft on those weights in fp32."""

import json
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers

from tinsmith.bench.request import Request, check
from tinsmith.bench.tables import Row, Table
from tinsmith.data.sources import read_source
from tinsmith.errors import UsageError
from tinsmith.models.loading import load_weights
from tinsmith.models.opening import open_model
from tinsmith.nn.quantized import QuantizedLinear

_TEXT = "What is the capital of France? The capital of France is Paris, which lies on the Seine."


def run(request: Request) -> Iterator[Table]:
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
