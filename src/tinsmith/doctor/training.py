"""Short runs of `tinsmith finetune` on the kernels, each held to the same run in plain torch on the CPU."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from tinsmith.backends import use_backend
from tinsmith.doctor import Context, Finding, Part
from tinsmith.doctor.commands import on_the_kernels, request_for
from tinsmith.doctor.self_tests import OPS, place_under_test
from tinsmith.models.from_scratch import open_config
from tinsmith.native import library, routing

_SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,  # so that the layers, and not the head alone, decide the loss
}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
}
# Every token goes to every expert: a rounding that changed a token's choice would part the two runs.
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# Each with the kernels that it must reach, beyond those of every model.
_MODELS: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    "dense": ("llama", {"intermediate_size": 128}, ("glu", "glu_backward")),
    "hybrid": (
        "qwen3_5_moe_text",
        {**_GATED_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 64},
        ("gated_delta", "gated_delta_backward", "causal_conv", "gated_rms_norm", "expert_sort", "expert_matmul"),
    ),
}
_METHODS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "full": ({"lr": 3e-3}, ()),
    "qlora": ({"lr": 1e-2, "method": "lora", "quantize": "nf4"}, ("quantize", "dequantize")),
}
_EVERY_RUN = ("attention", "rope", "rms_norm", "rms_norm_backward", "cross_entropy", "square_sum", "adam")
# By how much any loss may differ from the CPU's, as a share of what the CPU's run has learnt.
_TOLERANCES = {"fp32": 0.002, "bf16": 0.05}
_OPTIONS = {"steps": 6, "batch_size": 2, "seq_len": 48, "held_out": 4, "eval_every": 0, "keep_checkpoints": 0}
_WORDS = ("tin", "solder", "anvil", "shears", "kettle", "lantern")
_RECORDS = 48


def parts(_context: Context) -> Iterator[Part]:
    for case in itertools.product(_MODELS, _METHODS, _TOLERANCES):
        yield Part(f"training {' '.join(case)}", f"{__name__}:compare", case)


def compare(context: Context, model: str, method: str, dtype: str) -> Iterator[Finding]:
    place, options = place_under_test(), _OPTIONS | _METHODS[method][0] | _lay_out(context.scratch, model)

    def losses(device: torch.device, name: str) -> list[float]:
        """Each step's, and last the held-out loss, which shows the last step too."""
        out = context.scratch / name
        request_for(context, device).tinsmith("finetune", **options, dtype=dtype, out=out)
        found = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
        found.append(json.loads((out / "summary.json").read_text())["held_out_loss_after"])
        return [math.nan if loss is None else loss for loss in found]

    with use_backend("torch"):
        expected = losses(routing.CPU.device, "expected")
    yield {"cpu_losses": expected}
    before = _launches(place)
    with on_the_kernels(emulate=place.emulate):
        got = losses(place.device, "got")
    launches = {name: count - before[name] for name, count in _launches(place).items() if count > before[name]}
    yield {"on": str(place), "losses": got, "launches": launches}
    yield judge(got, expected, _TOLERANCES[dtype])
    needed = (*_EVERY_RUN, *_MODELS[model][2], *_METHODS[method][1])
    # Elsewhere, torch's own ops are chosen where they are faster, or the card is old.
    if _runner(place) == "metal" and (unused := [name for name in needed if name not in launches]):
        yield {"failure": f"these kernels did not run: {', '.join(unused)}"}


def judge(got: list[float], expected: list[float], tolerance: float) -> Finding:
    gap = float((torch.tensor(got, dtype=torch.float64) - torch.tensor(expected, dtype=torch.float64)).abs().max())
    allowed = tolerance * (expected[0] - expected[-1])
    summary = f"the loss went from {got[0]:.3f} to {got[-1]:.3f}, within {gap:.1e} of the CPU's"
    finding = {"summary": summary, "largest_gap": gap, "allowed_gap": allowed}
    return finding if gap < allowed else finding | {"failure": f"a loss is {gap:.3g} from the CPU's"}


def _runner(place: routing.Place) -> str:
    return "metal" if place.emulate or place.device.type == "mps" else place.device.type


def _launches(place: routing.Place) -> dict[str, int]:
    return {op.name: library.ops()._launches(op.name, _runner(place)) for op in OPS}


def _lay_out(folder: Path, model: str) -> dict[str, Path]:
    """A model with seeded weights, and records so short that rows are packed."""
    base, data, tokenizer = folder / "base", folder / "data.jsonl", open_config(None).tokenizer
    model_type, sizes, _ = _MODELS[model]
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id}
    tokens |= {"eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **sizes, **tokens)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    tokenizer.save_pretrained(base)
    words = random.Random(0)
    records = (
        {"prompt": f"{number} ", "completion": " ".join(words.choices(_WORDS, k=2))} for number in range(_RECORDS)
    )
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"model": base, "data": data}
