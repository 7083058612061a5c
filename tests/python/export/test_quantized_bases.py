"""The commands on a base that another library has quantized, and on files that are damaged or cannot be read."""

import functools
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import tinsmith
from tinsmith.cli import main
from tinsmith.errors import UsageError
from tinsmith.models.adapters.folder import find_adapter
from tinsmith.models.layer_names import quantized_layers
from tinsmith.nn.deferred import DeferredParameter

from support import quantized_bases as bases
from support.consumers import needs_mlx, relative_error
from support.families import tokens_of
from support.published import change_json, load_published, publish, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
UP = "model.layers.0.mlp.up_proj"
STACK = "model.layers.0.mlp.experts.down_proj"
TOKENS = tokens_of(1, 24)


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS).logits.float()


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def output(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--device", "cpu"]) == 0
    return capsys.readouterr()


def assert_plain(folder, expected):
    """Transformers loads it, and it has the keys and dtypes of the dequantized base. Returns the keys that changed."""
    assert "quantiz" not in Path(folder, "config.json").read_text()
    load_published(folder)
    found = tensors_of(folder)
    assert {key: each.dtype for key, each in found.items()} == {key: each.dtype for key, each in expected.items()}
    return {key for key in found if not torch.equal(found[key], expected[key])}


@pytest.mark.parametrize(
    ("write", "scheme"),
    [
        (functools.partial(bases.bitsandbytes_4bit, family="gemma3"), "nf4"),
        (bases.mxfp4, "int8"),
        (functools.partial(bases.fp8, family="mistral3", block=None), "int8"),
        (functools.partial(bases.fp8, family="qwen3_moe"), "int8"),
        pytest.param(functools.partial(bases.mlx, q_bits=4), "int8", marks=needs_mlx),
    ],
    ids=["bitsandbytes", "mxfp4", "fp8-tensors", "fp8-blocks", "mlx"],
)
def test_results_are_the_dequantized_base_with_what_was_trained(write, scheme, finetune, export):
    expected = write("base")
    assert "are dequantized as they are read" in finetune("--steps", 1, "--out", "full")
    changed = assert_plain("full/final", expected)
    assert any(key.endswith("layers.1.self_attn.o_proj.weight") for key in changed)
    assert not any("vision" in key for key in changed)

    layer = "layers.1.self_attn.o_proj"
    said = finetune("--method", "lora", "--target-layers", layer, "--steps", 1)
    assert f"are converted to {scheme}" in said
    assert ("--quantize nf4 would halve" in said) == (getattr(write, "func", write) in (bases.mxfp4, bases.mlx))
    assert find_adapter("run/final").quantize == scheme
    export("run", "--out", "merged")
    assert assert_plain("merged", expected) == {key for key in expected if key.endswith(f"{layer}.weight")}


@needs_mlx
@pytest.mark.parametrize(
    ("write", "family"),
    [(bases.bitsandbytes_4bit, ""), (bases.mxfp4, ""), (bases.mlx, "llama"), (bases.mlx, "qwen3_moe")],
)
def test_mlx_lm_runs_the_result(write, family, finetune, export):
    import mlx.core
    import mlx_lm

    write("base", **{"family": family, "dtype": torch.float32} if write is bases.mlx else {})
    finetune("--method", "lora", "--quantize", "none", "--target-layers", "o_proj")
    is_adapter = "it is an adapter" in export("run", "--out", "out", "--format", "mlx")
    assert is_adapter == (write is bases.mlx)
    model = (mlx_lm.load("base", adapter_path="out") if is_adapter else mlx_lm.load("out"))[0]
    model.set_dtype(mlx.core.float32)
    found = bases.in_torch(model(mlx.core.array(TOKENS.numpy())))
    trained, base = (
        logits(tinsmith.from_pretrained(each, quantize="none", dtype="float32")) for each in ("run", "base")
    )
    assert relative_error(found, trained) < relative_error(base, trained) / 10


def test_skipped_modules_stay_unquantized_unless_a_scheme_is_asked_for(finetune, capsys):
    bases.bitsandbytes_4bit("base", skip=["model.layers.1.mlp"])
    every = set(quantized_layers(tinsmith.from_pretrained("base", quantize="int8", device="cpu")))
    published = {name for name in every if not name.startswith("model.layers.1.mlp")}
    assert (len(every), len(published)) == (14, 11)
    assert set(quantized_layers(tinsmith.from_pretrained("base", device="cpu"))) == published
    assert not quantized_layers(tinsmith.from_pretrained("base", quantize="none", device="cpu"))
    finetune("--method", "lora")
    assert set(find_adapter("run/final").quantized) == published

    def weights(*words):
        return json.loads(output(capsys, "plan", "--model", "base", "--json", *words).out)["weights_bytes"]

    sizes = [weights("--method", "lora", *words) for words in (["--quantize", "nf4"], [], ["--quantize", "none"])]
    assert sizes[0] < sizes[1] < sizes[2]


@needs_mlx
@pytest.mark.parametrize("options", [{"q_bits": 3}, {"q_mode": "mxfp4"}], ids=["affine", "mxfp4"])
def test_a_quantized_table_stays_on_disk(options, monkeypatch):
    monkeypatch.setattr("tinsmith.models.deferring.LEAST_TABLE_ELEMENTS", 1)
    expected = bases.mlx("base", **options)["model.embed_tokens.weight"]
    table = tinsmith.from_pretrained("base", device="cpu").get_input_embeddings().requires_grad_(False)
    for tokens in (TOKENS, TOKENS[:, :0]):
        assert torch.equal(table(tokens), expected[tokens])
    assert isinstance(table.weight, DeferredParameter)


def test_generate_and_eval_say_how_they_hold_it(capsys):
    bases.llm_int8("base")
    Path("text.txt").write_text("tin " * 40)
    said = "base is quantized as 8-bit bitsandbytes, and its weights are converted to int8"
    assert said in output(capsys, "generate", "--model", "base", "--prompt", "?", "--max-new-tokens", "2").err
    assert said in output(capsys, "eval", "--model", "base", "--data", "text.txt").err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "quantized with GPTQ"),
        ({"quant_method": "awq"}, "quantized with AWQ"),
        ({"quant_method": "modelopt"}, "quantized with modelopt"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "FP8 and FP4 mixed"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotations"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int", "num_bits": 4}}}},
            "compressed-tensors' 4-bit int format",
        ),
        ({"bits": 4, "group_size": 32, "mode": "ternary"}, "MLX's ternary mode"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "settings for that are damaged"),
        ({"bits": "four", "group_size": 64}, "settings for that are damaged"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "settings for that are damaged"),
    ],
)
def test_other_formats_are_refused_by_name_without_their_weights(settings, cause, finetune):
    (publish("llama", "base") / "model.safetensors").unlink()
    change_json("base/config.json", quantization_config=settings)
    assert cause in finetune(status=2)


def test_a_mistyped_field_of_the_config_is_named_with_its_fault(finetune):
    change_json(publish("llama", "base") / "config.json", vocab_size="260")
    assert "'vocab_size' expected int, got str" in finetune(status=2)


def _first_is(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view(tensor.shape)


@pytest.mark.parametrize(
    ("write", "key", "change", "cause"),
    [
        (bases.bitsandbytes_4bit, f"{UP}.weight", lambda codes: codes[1:], "lacks the 4,096 bytes"),
        (bases.bitsandbytes_4bit, f"{UP}.weight.nested_absmax", _first_is(torch.nan), "not finite"),
        (bases.bitsandbytes_4bit, f"{UP}.weight.quant_state.bitsandbytes__nf4", lambda text: text[:-9], "quant_state"),
        (bases.llm_int8, f"{UP}.weight_format", lambda order: order + 2, "not stored by rows"),
        (bases.fp8, f"{UP}.weight_scale_inv", lambda scales: scales[:4], "do not cover it in blocks of 16"),
        (bases.mxfp4, f"{STACK}_scales", _first_is(255), "not finite"),
        (bases.mxfp4, f"{STACK}_scales", lambda scales: scales[1:], "has the shape"),
        pytest.param(bases.mlx, f"{UP}.biases", lambda biases: biases[1:], "has the shape", marks=needs_mlx),
    ],
)
def test_a_damaged_part_is_refused(write, key, change, cause):
    write("base")
    tensors = tensors_of("base")
    save_file(tensors | {key: change(tensors[key]).clone()}, "base/model.safetensors")
    with pytest.raises(UsageError, match=f"its quantized model.layers.0.* .*{cause}"):
        tinsmith.from_pretrained("base", device="cpu")


@pytest.mark.parametrize(
    "write", [bases.bitsandbytes_4bit, bases.llm_int8, bases.fp8, bases.mxfp4, pytest.param(bases.mlx, marks=needs_mlx)]
)
def test_codes_are_never_taken_for_weights(write):
    """Whichever part is lost, and whatever config.json says instead."""
    write("whole")
    tensors = tensors_of("whole")
    shutil.copytree("whole", "base")
    for lost in [key for key in tensors if key.startswith((UP, STACK)) and not key.endswith(("format", "bias"))]:
        save_file({key: each for key, each in tensors.items() if key != lost}, "base/model.safetensors")
        with pytest.raises(UsageError, match="quantized"):
            tinsmith.from_pretrained("base", device="cpu")
    other = "fp8" if read_json("whole/config.json")["quantization_config"].get("quant_method") == "mxfp4" else "mxfp4"
    for settings in (None, {"quant_method": other}):
        change_json("whole/config.json", quantization_config=settings, quantization=None)
        with pytest.raises(UsageError, match=r"is part of a quantized weight, but config\.json"):
            tinsmith.from_pretrained("whole", device="cpu")


def test_another_trainers_adapter_leaves_its_base_quantized():
    bases.bitsandbytes_4bit("base", family="gemma3")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    expected = peft.get_peft_model(tinsmith.from_pretrained("base", device="cpu"), config)
    expected.save_pretrained("adapter")
    Path("adapter/tinsmith_adapter.json").unlink()
    loaded = tinsmith.from_pretrained("adapter", device="cpu")
    assert len(quantized_layers(loaded)) == len(quantized_layers(expected)) > 0
    torch.testing.assert_close(logits(loaded), logits(expected))
