"""The stored form of quantized experts. Never write the fixture anew."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tinsmith
from tinsmith.ops.quantization import QuantizedLayout, dequantize_weight

from support.mixtures import experts_of
from support.tiny_model import tiny_model

FIXTURE = Path(__file__).parent / "fixtures" / "stacks_format_1.safetensors"
STACKS = ("gate_up_proj", "down_proj")
# Blocks of 64 weights run on from one expert into the next. gpt-oss keeps an expert as [in, out].
SIZES = {"qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 10}, "gpt_oss": {"num_local_experts": 3}}


def experts(family):
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_experts_per_tok": 2, **SIZES[family]}
    return experts_of(tiny_model(family, **sizes))[0]


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "nf4"), ("gpt_oss", "int8")])
def test_format_1_is_read_and_written_as_it_was_released(family, scheme):
    stored = load_file(FIXTURE)
    weights, quantized, values = (
        {name: stored[f"{family}/{part}/{name}"].clone() for name in STACKS} for part in ("weight", scheme, "values")
    )
    loaded = tinsmith.quantize(experts(family), scheme)
    loaded.load_state_dict(quantized, strict=False)
    # A run that is resumed quantizes its base again.
    again = experts(family)
    again.load_state_dict(weights, strict=False)
    written = tinsmith.quantize(again, scheme).state_dict()
    for name, each in quantized.items():
        assert torch.equal(getattr(loaded, name).clone(), values[name])
        assert torch.equal(written[name], each)
        matrix = (values[name].mT if family == "gpt_oss" else values[name]).flatten(0, 1)
        assert torch.equal(dequantize_weight(each, QuantizedLayout.of(each), torch.float32), matrix)
