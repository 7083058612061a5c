"""`--format mlx`, as mlx-lm runs it."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

import tinsmith
from tinsmith.models.families import FAMILIES

from support.adapters import adapted, lokr, lora
from support.consumers import needs_mlx, relative_error
from support.families import tokens_of
from support.published import change_json, lively, load_published, publish, read_json, tiny_models, traits
from support.tiny_model import save_tiny_model, tiny_model, tiny_tokenizer

pytestmark = [needs_mlx, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
INTERVAL = {"full_attention_interval": 2}
OTHER_ROPE = {
    "rope_theta": 50.0,
    "rope_local_base_freq": 5.0,
    "partial_rotary_factor": 0.25,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
TOKENS = tokens_of(1, 32)  # within the tiny Phi-3's original length, for which mlx-lm is given the factors


def in_mlx(folder, base="base"):
    """The logits, and the tokenizer."""
    import mlx.core
    import mlx_lm

    is_adapter = Path(folder, "adapters.safetensors").exists()
    model, tokenizer = mlx_lm.load(base, adapter_path=folder) if is_adapter else mlx_lm.load(folder)
    return torch.from_numpy(np.array(model(mlx.core.array(TOKENS.numpy())))), tokenizer


def with_adapter(config, base="base"):
    """Writes adapter/, and returns its logits in peft."""
    model = adapted(load_published(base), config).eval()
    model.save_pretrained("adapter", save_embedding_layers=False)
    return model(TOKENS).logits.detach()


def text_layers(folder):
    layers = load_published(folder).named_modules()
    names = [name for name, layer in layers if isinstance(layer, torch.nn.Linear) and ".layers." in name]
    names = [name for name in names if not name.endswith("mixer.out_proj")]  # which peft refuses
    return [name for name in names if "vision" not in name and "_proj" in name and "per_layer" not in name]


@pytest.mark.parametrize("family", tiny_models("mlx"))
def test_mlx_lm_finds_the_same_logits_with_a_model_and_with_an_adapter(family, export):
    """The model's export is the adapter's base, since mlx-lm misreads a config.json as transformers now saves it."""
    export(publish(family, "saved"), "--out", "model", "--format", "mlx")
    assert relative_error(in_mlx("model")[0], load_published("saved")(TOKENS).logits.detach()) < 1e-4
    publish(family, "base")
    shutil.copy("model/config.json", "base")
    change_json("base/config.json", model_type=read_json("saved/config.json")["model_type"])
    expected = with_adapter(lora(target_modules=text_layers("base"), use_rslora=True))
    export("adapter", "--out", "exported", "--format", "mlx")
    # mlx-lm cannot read the first two as transformers stores them. The others have layers that need merging.
    assert Path("exported/adapters.safetensors").exists() == (
        family not in ("qwen3_5_text", "gpt_oss", "deepseek_v3", "lfm2", "granitemoehybrid", "nemotron_h")
    )
    assert relative_error(in_mlx("exported")[0], expected) < 1e-4


@pytest.mark.parametrize(
    "config",
    [
        lokr(),
        lora(use_dora=True),
        lora(trainable_token_indices=[5]),
        lora(target_modules=["lm_head"]),
        lora(bias="all"),
    ],
    ids=["lokr", "dora", "tokens", "head", "biases"],
)
def test_what_is_no_adapter_of_mlx_lm_s_is_merged(config, export):
    publish("llama", "base")
    expected = with_adapter(config)
    assert "mlx_lm.generate --model out\n" in export("adapter", "--out", "out", "--format", "mlx")
    assert relative_error(in_mlx("out")[0], expected) < 1e-4


def test_an_adapter_is_merged_if_mlx_lm_would_misread_its_base(export):
    publish("llama-3", "base")
    expected = with_adapter(lora())
    assert relative_error(in_mlx("base")[0], load_published("base")(TOKENS).logits.detach()) > 0.01
    export("adapter", "--out", "out", "--format", "mlx")
    assert relative_error(in_mlx("out")[0], expected) < 1e-4


@pytest.mark.parametrize("base_stops", [True, False])
def test_a_run_agrees_and_stops_where_it_was_taught_to(base_stops, finetune, export):
    publish("llama", "base") if base_stops else save_tiny_model("base")
    finetune("--method", "lora", "--quantize", "nf4")
    errors = export("run", "--out", "out", "--format", "mlx")
    assert ("--adapter-path out" in errors) == base_stops
    found, tokenizer = in_mlx("out")
    expected = peft.AutoPeftModelForCausalLM.from_pretrained("run/final")(TOKENS).logits.detach()
    assert relative_error(found, expected) < 1e-4
    assert tokenizer.convert_tokens_to_ids("<|end|>") in tokenizer.eos_token_ids


@pytest.mark.parametrize(
    ("family", "key"),
    [
        *((family, "rope_theta") for family in ("llama", "qwen3", "qwen3_next", "qwen3_vl", "gemma3_text")),
        *((family, "partial_rotary_factor") for family in ("qwen3_next", "phi3")),
        *((family, "rope_scaling") for family in ("llama", "qwen3", "qwen3_next", "qwen3_5_text", "gemma3_text")),
        ("gemma3_text", "rope_local_base_freq"),
    ],
)
def test_where_an_older_key_contradicts_rope_parameters_mlx_lm_gets_what_trained(family, key, export):
    values = read_json(publish(family, "base") / "config.json")
    values.get("text_config", values)[key] = OTHER_ROPE[key]
    Path("base/config.json").write_text(json.dumps(values))
    expected = with_adapter(lora(target_modules=["down_proj"]))
    export("adapter", "--out", "out", "--format", "mlx")
    assert relative_error(in_mlx("out")[0], expected) < 1e-4


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "lfm2", "granitemoehybrid"])
def test_a_scaled_rope_is_refused_where_mlx_lm_would_ignore_it(family, export):
    publish(family, "base")
    rope = {"rope_type": "default", "rope_theta": 1e3}
    change_json("base/config.json", rope_parameters=rope, position_embedding_type="rope")
    export("base", "--out", "plain", "--format", "mlx")
    plain, _ = in_mlx("plain")
    scaling = OTHER_ROPE["rope_scaling"] | {"type": "linear"}
    for folder in ("base", "plain"):
        change_json(f"{folder}/config.json", rope_parameters=rope | scaling, rope_scaling=scaling, rope_theta=1e3)
    assert torch.equal(in_mlx("plain")[0], plain)
    assert relative_error(plain, load_published("base")(TOKENS).logits.detach()) > 0.01
    assert "RoPE has linear scaling" in export("base", "--out", "out", "--format", "mlx", status=2)
    assert not Path("out").exists()


def test_a_full_run_keeps_the_rope_that_mlx_lm_reads(finetune):
    rope = read_json(publish("llama-3", "base") / "config.json")["rope_parameters"]
    change_json("base/config.json", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    finetune()
    assert relative_error(in_mlx("run/final")[0], load_published("run/final")(TOKENS).logits.detach()) < 1e-4


def test_saving_from_python_replaces_an_older_key_that_the_model_ignores():
    model = tinsmith.from_pretrained(publish("qwen3_next", "base"), torch_dtype="auto", device="cpu")
    model.config.partial_rotary_factor = 0.25  # as transformers 5.17 leaves it, whatever `rope_parameters` say
    model.save_pretrained("saved")
    assert read_json("saved/config.json")["partial_rotary_factor"] == 0.5


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_a_model_that_is_merged_and_saved_from_python_is_its_base_to_mlx_lm(family, quantize):
    base = publish(family, "base")
    change_json("base/config.json", auto_map={"AutoModel": "absent.Model"})
    if family == "llama":
        change_json("base/config.json", rope_parameters=None, rope_theta=500.0)
    else:  # as the published ones have it
        change_json("base/config.json", text_config=read_json("base/config.json")["text_config"] | INTERVAL)
    model = tinsmith.from_pretrained(base, quantize=quantize, torch_dtype="auto", device="cpu")
    model = adapted(model, lora(target_modules=["up_proj"])).eval()
    tiny_tokenizer(chat_template="my own").save_pretrained("merged")
    tinsmith.merge(model).save_pretrained("merged")
    assert Path("merged/chat_template.jinja").read_text() == "my own"
    config, expected = read_json("merged/config.json"), model(TOKENS).logits.detach()
    assert (config["architectures"], "auto_map" in config) == (read_json("base/config.json")["architectures"], False)
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert relative_error(load_published("merged")(TOKENS).logits.detach(), expected) < 1e-4
    assert relative_error(in_mlx("merged")[0], expected) < 1e-4


@pytest.mark.parametrize(
    "family", [each for each in FAMILIES if each.mlx and each.mlx.assumed], ids=lambda each: each.model_types[0]
)
def test_a_spec_knows_mlx_lms_defaults(family):
    from mlx_lm.models import qwen3_5
    from mlx_lm.utils import _get_classes

    (model_type,) = family.model_types
    _, arguments = _get_classes({"model_type": family.mlx.model_type or model_type})
    if model_type.startswith("qwen3_5"):  # its arguments are those of the multimodal model
        arguments = qwen3_5.TextModelArgs
    assert {key: getattr(arguments, key) for key in family.mlx.assumed} == family.mlx.assumed


@pytest.mark.parametrize("experts", [0, 4])
def test_granite_4_as_transformers_saves_it_and_with_no_limit_on_its_time_steps(experts, export):
    model_type, changes = traits("granitemoehybrid")
    model = lively(tiny_model(model_type, **changes | {"num_local_experts": experts}))
    model.model.layers[0].mamba.dt_bias.data.fill_(-12)
    model.model.layers[0].mamba.D.data.zero_()
    model.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    change_json("base/config.json", time_step_limit=None)
    assert "warning" not in export("base", "--out", "out", "--format", "mlx")
    assert relative_error(in_mlx("out")[0], model(TOKENS).logits.detach()) < 1e-4


def test_a_type_that_is_not_tested_in_mlx_lm_is_said_to_be_so(export):
    assert "gpt2 is not tested in mlx-lm" in export(save_tiny_model("base", "gpt2"), "--out", "out", "--format", "mlx")
