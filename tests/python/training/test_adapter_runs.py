"""`finetune` with an adapter, the folder that it leaves, and `export`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.cli import main
from tinsmith.errors import UsageError
from tinsmith.models.adapters.folder import RECORD, WEIGHTS, find_adapter
from tinsmith.models.files import tensor_files

from support.adapters import adapted, dequantized_twin, lokr, lora
from support.families import eager_gemma_with_vision, eager_model, tokens_of
from support.tiny_model import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::FutureWarning")
QUICK = ("--steps", 4, "--lr", 1e-2, "--dtype", "fp32")
FIXTURE = Path(__file__).parent / "fixtures" / "adapter_record_format_1.json"
WITHOUT_TINSMITH = """
import sys
sys.modules["tinsmith"] = None
import peft, torch, transformers
load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.load("tokens.pt")
results = {}
for run in ("lora", "lokr"):
    peft.AutoPeftModelForCausalLM.from_pretrained(f"../{run}/final")
    models = peft.PeftModel.from_pretrained(load("dequantized"), f"../{run}/final"), load(f"../{run}-export")
    results[run] = [model(tokens).logits.detach() for model in models]
torch.save(results, "results.pt")
"""


@pytest.fixture
def export(capsys):
    def run(*words):
        capsys.readouterr()
        return main(["export", "--device", "cpu", *map(str, words)]), *capsys.readouterr()

    return run


@torch.no_grad()
def logits(model):
    model = tinsmith.from_pretrained(model, device="cpu") if isinstance(model, str) else model
    return model.eval()(tokens_of()).logits.float()


def assert_close(found, expected, tolerance=2e-5):
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def peft_adapter(config, family="llama", scheme=None):
    """Writes base/ and adapter/ with plain peft, and returns that model's logits."""
    model = eager_model(family)
    model.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    model = adapted(dequantized_twin(AutoModelForCausalLM.from_pretrained("base"), scheme), config)
    model.save_pretrained("adapter", save_embedding_layers=False)
    if scheme is not None:
        Path("adapter", RECORD).write_text(json.dumps({"format": 1, "quantize": scheme, "dtype": "float32"}))
    return logits(model)


def test_plain_peft_and_transformers_give_what_tinsmith_gives(finetune, export, model_folder):
    shutil.copytree(model_folder, "a base")
    for method in ("lora", "lokr"):
        options = ("--model", "a base", "--method", method, "--quantize", "nf4", "--rank", 3, "--alpha", 7.5)
        assert finetune(*options, *QUICK, "--out", method)[0] == 0
        assert summary(method)["held_out_loss_after"] < summary(method)["held_out_loss_before"] - 0.1
        assert export(method, "--out", f"{method}-export", "--quantize", "nf4")[:2] == (0, f"{method}-export\n")
    dequantized_twin(AutoModelForCausalLM.from_pretrained("a base"), "nf4").save_pretrained("elsewhere/dequantized")
    torch.save(tokens_of(), "elsewhere/tokens.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_TINSMITH], cwd="elsewhere", check=True)
    for method, results in torch.load("elsewhere/results.pt").items():
        for found in results:
            assert_close(found, logits(method))


def test_the_seed_alone_decides_a_run(finetune):
    files = []
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.manual_seed(len(files))
        assert finetune("--method", "lora", "--lora-dropout", 0.1, "--seed", seed, "--steps", 2, "--out", out)[0] == 0
        files.append(Path(out, "final", WEIGHTS).read_bytes())
    assert files[0] == files[1] != files[2]


def test_going_on_from_an_adapter(finetune):
    assert finetune("--method", "lora", "--quantize", "int8", "--target-layers", "v_proj,lm_head", *QUICK)[0] == 0
    assert len(load_file(f"run/final/{WEIGHTS}")) == 2 * 3
    for method in ("lora", "full"):
        assert finetune("--model", "run", "--method", method, *QUICK, "--out", method)[0] == 0
        assert summary(method)["held_out_loss_before"] == pytest.approx(summary("run")["held_out_loss_after"], rel=1e-4)
    assert find_adapter("lora/final").quantize == "int8"
    assert find_adapter("full/final") is None
    for options, advice in (
        (("--method", "lokr"), "give --method lora"),
        (("--method", "lora", "--rank", 2), "--rank"),
    ):
        status, _, errors = finetune("--model", "run", *options, "--out", "refused")
        assert status == 2
        assert advice in errors


def test_a_run_from_scratch_keeps_the_weights_under_its_adapter(finetune, export):
    assert finetune("--from-scratch", "--method", "lora", "--quantize", "nf4", *QUICK)[0] == 0
    expected = logits("run")
    Path("run").rename("moved")
    assert export("moved", "--out", "merged", "--dtype", "f32")[0] == 0
    assert_close(logits("merged"), expected)


def test_layers_that_cannot_be_targets(finetune):
    eager_model("gpt2").save_pretrained("gpt2")
    tiny_tokenizer().save_pretrained("gpt2")
    for options, advice in (
        (("--method", "lora", "--target-layers", "q_proj,w_proj"), "no layer 'w_proj'"),
        (("--method", "lora", "--target-layers", "mlp"), "--target-layers"),
        (("--method", "lokr", "--model", "gpt2"), "give --method lora"),
    ):
        status, _, errors = finetune(*options)
        assert status == 2
        assert advice in errors


@pytest.mark.parametrize(
    ("family", "scheme", "config"),
    [
        ("gpt2", "nf4", lora()),
        ("llama", "int8", lora(use_dora=True, use_rslora=True, alpha_pattern={"q_proj": 1}, bias="all")),
        ("llama", "nf4", lokr(target_modules=["up_proj"])),
        ("qwen3", "nf4", lora(target_modules=["lm_head", "q_proj"])),
        ("qwen3", None, lora(target_modules=["embed_tokens"])),
        ("qwen3", None, lora(modules_to_save=["lm_head"])),
        ("mixtral", "int8", lora(target_modules=["q_proj"])),
    ],
    ids=["conv1d", "dora and scales", "lokr", "tied head", "tied embedding", "saved head", "experts"],
)
def test_peft_s_own_adapters_load_and_export(family, scheme, config, export, monkeypatch):
    monkeypatch.setattr(tensor_files, "_LEAST_SHARD_BYTES", 1)
    expected = peft_adapter(config, family, scheme)
    assert_close(logits("adapter"), expected)
    assert export("adapter", "--out", "merged", "--quantize", scheme or "none")[0] == 0
    assert len(list(Path("merged").glob("model-*-of-*.safetensors"))) > 3
    assert_close(logits(AutoModelForCausalLM.from_pretrained("merged")), expected)


@pytest.mark.parametrize(
    ("family", "tokens", "stays_tied"),
    [
        ("llama", [3, 7], False),
        ("llama", {"embed_tokens": [3, 7], "lm_head": [9, 3]}, False),
        ("qwen3", [3, 7], True),
        ("gemma3_text", {"embed_tokens": [3, 7], "lm_head": [3, 7]}, True),
        ("qwen3", {"embed_tokens": [3, 7], "lm_head": [9]}, False),
        ("qwen3", {"lm_head": [9]}, False),
    ],
)
def test_trained_tokens_are_merged(family, tokens, stays_tied, export):
    trained = [3, 7, 9]
    peft_adapter(lora(trainable_token_indices=tokens), family)
    inputs = torch.cat([torch.tensor([trained] * 2), tokens_of()], 1)
    expected = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(inputs).logits
    assert export("adapter", "--out", "merged", "--dtype", "f32")[0] == 0
    merged, base = map(AutoModelForCausalLM.from_pretrained, ("merged", "base"))
    loaded = tinsmith.from_pretrained("adapter", device="cpu")
    for model in (merged, loaded, tinsmith.merge(loaded)):
        assert_close(model(inputs).logits, expected)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == stays_tied
    changed = (merged.lm_head.weight != base.lm_head.weight) | (
        merged.model.embed_tokens.weight != base.model.embed_tokens.weight
    )
    assert {*changed.any(1).nonzero().flatten().tolist()} <= {*trained}


@pytest.mark.parametrize("fault", ["no place for 1", "lacks 1", "other shapes", "cannot read"])
def test_an_adapter_that_does_not_match_is_an_error(fault, export):
    peft_adapter(lora())
    tensors = load_file(path := Path("adapter", WEIGHTS))
    name, tensor = tensors.popitem()
    changes = {"no place for 1": {name.replace("model.", "net."): tensor}, "other shapes": {name: tensor[1:]}}
    save_file(tensors | changes.get(fault, {}), path)
    if fault == "cannot read":
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match=fault):
        logits("adapter")
    status, _, errors = export("adapter", "--out", "merged")
    assert (status, fault in errors, Path("merged").exists()) == (2, True, False)


def test_an_adapter_in_its_model_s_own_folder_is_not_overlooked():
    expected = peft_adapter(lora())
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    Path("base").rename("both")
    assert_close(logits("both"), expected)


@pytest.mark.parametrize("kind", ["experts", "vision"])
def test_models_whose_files_name_their_weights_otherwise(kind, finetune, export):
    (eager_model("mixtral") if kind == "experts" else eager_gemma_with_vision()).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    status, _, errors = finetune("--model", "base", "--method", "lora", "--quantize", "int8", *QUICK)
    assert status == 0, errors
    status, _, errors = export("run", "--out", "merged", "--quantize", "int8")
    assert status == 0, errors
    assert_close(logits(AutoModelForCausalLM.from_pretrained("merged")), logits("run"))


@pytest.mark.parametrize("trained", ["bfloat16", "float32"])
def test_the_base_is_packed_as_in_training_whatever_dtype_it_runs_in(trained):
    peft_adapter(lora())
    Path("adapter", RECORD).write_text(json.dumps({"format": 1, "quantize": "nf4", "dtype": trained}))
    original = AutoModelForCausalLM.from_pretrained("base", dtype=getattr(torch, trained))
    expected = tinsmith.quantize(original, "nf4").model.layers[0].mlp.up_proj.quantized
    for dtype in (torch.bfloat16, torch.float32):
        layer = tinsmith.from_pretrained("adapter", dtype=dtype, device="cpu").model.layers[0].mlp.up_proj.base_layer
        assert torch.equal(layer.quantized, expected)
        assert layer.weight.dtype == dtype


def test_the_record_s_format():
    peft_adapter(lora())
    shutil.copy(FIXTURE, record := Path("adapter", RECORD))
    config = peft.PeftConfig.from_pretrained("adapter")
    config.base_model_name_or_path = str(Path("gone").resolve())
    config.save_pretrained("adapter")
    saved = find_adapter("adapter")
    assert (saved.quantize, saved.dtype, saved.base) == ("nf4", torch.bfloat16, str(Path("base").resolve()))
    for text, advice in (('{"format": 3}', "upgrade"), ("[1]", "cannot read"), ('{"format": 1}', "damaged")):
        record.write_text(text)
        with pytest.raises(UsageError, match=advice):
            find_adapter("adapter")
    record.unlink()
    with pytest.raises(UsageError, match="which is not there"):
        find_adapter("adapter")


def test_a_full_run_exports_in_16_bits_with_its_tokenizer_and_stop_tokens(finetune, export):
    assert finetune(*QUICK)[0] == 0
    assert export("run", "--out", "new/merged", "--dtype", "bf16")[0] == 0
    trained, exported = load_file("run/final/model.safetensors"), load_file("new/merged/model.safetensors")
    assert trained.keys() == exported.keys()
    assert all(
        exported[name].dtype == torch.bfloat16 and exported[name].equal(trained[name].bfloat16()) for name in trained
    )
    models = [AutoModelForCausalLM.from_pretrained(each) for each in ("new/merged", "run/final")]
    assert models[0].dtype == torch.bfloat16
    assert models[0].generation_config.eos_token_id == models[1].generation_config.eos_token_id
    assert AutoTokenizer.from_pretrained("new/merged").chat_template == tiny_tokenizer().chat_template


def test_an_export_is_whole_or_absent_and_overwrites_nothing(export, model_folder, monkeypatch):
    shutil.copytree(model_folder, "huge")
    tensors = load_file("huge/model.safetensors")
    save_file(tensors | {"model.norm.weight": 1e6 * tensors["model.norm.weight"]}, "huge/model.safetensors")

    def damaged(path, checksums=tensor_files.checksums):
        path.write_bytes(path.read_bytes()[:-4] + b"tin!")
        return checksums(path)

    monkeypatch.setattr(tensor_files, "checksums", damaged)
    for words, advice in (
        (("huge", "--out", "huge"), "never overwrites"),
        (("huge", "--out", "merged", "--dtype", "f16"), "--dtype bf16"),
        (("huge", "--out", "merged"), "did not read back"),
        (("huge", "--out", "merged", "--dtype", "q8_0"), "no --dtype q8_0"),
        (("huge", "--out", "huge/config.json/merged"), "cannot write"),
        (("absent", "--out", "merged"), "no folder"),
    ):
        status, _, errors = export(*words)
        assert (status, advice in errors) == (2, True), errors
        assert [path.name for path in Path().iterdir()] == ["huge"]


def test_loading_and_exporting_pass_the_mps_audit(export, monkeypatch):
    monkeypatch.setattr("tinsmith.devices.device", torch.device)
    peft_adapter(lora(), "gpt2", "nf4")
    with tinsmith.use_backend("torch"), mps_audit() as report:
        model = tinsmith.from_pretrained("adapter", dtype=torch.bfloat16, device="mps")
        tinsmith.merge(model, in_place=True)
        assert export("adapter", "--out", "merged", "--device", "mps")[0] == 0
    assert not report.findings, report


@pytest.mark.parametrize("method", ["lora", "lokr"])
def test_a_resumed_run_repeats_the_unbroken_one(method, finetune):
    options = ("--method", method, "--quantize", "nf4", "--dtype", "bf16", "--steps", 4, "--save-every", 2)
    assert finetune(*options)[0] == 0
    unbroken = Path("run", "final", WEIGHTS).read_bytes()
    for folder in (Path("run", "final"), max(Path("run", "checkpoints").iterdir())):
        shutil.rmtree(folder)
    status, _, errors = finetune(*options, "--resume")
    assert (status, "resuming after step 2" in errors) == (0, True)
    assert Path("run", "final", WEIGHTS).read_bytes() == unbroken
