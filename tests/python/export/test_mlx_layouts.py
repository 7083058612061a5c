"""What mlx-lm's conversion does to each family's names and values is undone."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tinsmith
from tinsmith.errors import UsageError

from support import quantized_bases as bases
from support.consumers import needs_mlx, relative_error
from support.families import tokens_of
from support.published import MULTIMODAL, change_json, load_published, publish, read_json

pytestmark = needs_mlx
FAMILIES = (
    *("llama", "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_vl"),
    *("gemma3", "gemma4", "gemma4_moe", "gemma4_unified", "gpt_oss", "gpt2", "mistral3", "lfm2", "deepseek_v3"),
    *("granitemoehybrid", "nemotron_h"),
)
TOKENS = tokens_of(1, 24)


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unquantized_conversion_is_the_original(family, export):
    expected = logits(load_published(publish(family, "original")))
    if family == "gpt2":  # mlx-lm takes only the keys of the real one, which lack the prefix
        tensors = load_file(path := "original/model.safetensors")
        save_file({key.removeprefix("transformer."): each.clone() for key, each in tensors.items()}, "bare")
        Path("bare").replace(path)
    bases.convert_for_mlx("original", "base")
    assert relative_error(logits(tinsmith.from_pretrained("base", device="cpu")), expected) < 1e-5
    export("base", "--out", "exported")
    assert relative_error(logits(load_published("exported")), expected) < 1e-5
    assert "text_config" not in read_json("exported/config.json") or family not in MULTIMODAL


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "gemma4_moe", "mixtral"])
def test_a_quantized_one_gives_mlx_lms_logits(family):
    import mlx.core
    import mlx_lm

    bases.mlx("base", family, torch.float32, q_group_size=32)
    expected = bases.in_torch(mlx_lm.load("base")[0](mlx.core.array(TOKENS.numpy())))
    assert relative_error(logits(tinsmith.from_pretrained("base", quantize="none", device="cpu")), expected) < 1e-4


@pytest.mark.parametrize("quantize", [False, True])
def test_a_type_whose_changes_are_not_known_is_refused(quantize):
    bases.convert_for_mlx(publish("llama", "original"), "base", quantize=quantize)
    change_json("base/config.json", model_type="arcee")  # which has a Llama's keys
    with pytest.raises(UsageError, match="converted for MLX, and Tinsmith cannot undo what mlx-lm changes in a arcee"):
        tinsmith.from_pretrained("base", device="cpu")
