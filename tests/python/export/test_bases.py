"""An adapter knows its base: `--model`, `--format peft`, and the record, whoever saves it."""

import os
import pickle
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinsmith
from tinsmith.errors import UsageError
from tinsmith.models.adapters.folder import RECORD, find_adapter
from tinsmith.models.files.provenance import fingerprint

from support.adapters import adapted, lora
from support.consumers import relative_error
from support.families import stir, tokens_of
from support.published import change_json, load_published, publish, read_json
from support.tiny_model import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FIXTURES = Path(__file__).parents[1] / "training" / "fixtures"
NAME, FIRST, SECOND = "owner/kettle", 40 * "a", 40 * "b"
CHANGED = "no longer has the weights that the adapter in"


@torch.no_grad()
def logits(model):
    model = tinsmith.from_pretrained(model, device="cpu") if isinstance(model, str) else model
    return model.eval()(tokens_of()).logits.float()


def change_one_weight(folder):
    tensors = load_file(path := Path(folder, "model.safetensors"))
    tensors["model.embed_tokens.weight"][-1, -1] += 1
    save_file(tensors, path, metadata={"format": "pt"})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Gives a function that puts a new revision of a model into the Hub's cache, as a download would."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--owner--kettle"

    def commit(revision, **options):
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(revision)
        return save_tiny_model(repository / "snapshots" / revision, **options)

    return commit


def test_a_base_that_has_changed_is_refused_unless_it_is_named(finetune, export):
    publish("llama", "base")
    finetune("--method", "lora")
    shutil.copytree("base", "kept")
    expected = logits("run")
    change_one_weight("base")
    with pytest.raises(UsageError, match=CHANGED):
        logits("run")
    assert CHANGED in export("run", "--out", "merged", status=2)
    assert CHANGED in finetune("--model", "run", "--method", "lora", "--out", "further", status=2)
    export("run", "--out", "on_purpose", "--model", "base")
    assert load_published("on_purpose").model.embed_tokens.weight.equal(
        load_published("base").model.embed_tokens.weight
    )
    shutil.rmtree("base")
    export("run", "--out", "merged", "--model", "kept")
    assert relative_error(logits("merged"), expected) < 1e-5
    assert "is a whole model" in export("kept", "--out", "other", "--model", "kept", status=2)
    assert "does not fit" in export("run", "--out", "other", "--model", save_tiny_model("unfit"), status=2)


def test_the_fingerprint_is_of_the_tensors_and_not_of_their_files(finetune):
    publish("llama", "base")
    finetune("--method", "lora")
    expected, model = logits("run"), load_published("base")
    model.save_pretrained("sharded", max_shard_size="100KB")
    Path("base/model.safetensors").unlink()
    shutil.copytree("sharded", "base", dirs_exist_ok=True)
    assert torch.equal(logits("run"), expected)


def test_the_recorded_revision_loads_after_the_hub_has_moved_on(hub, finetune, export):
    first = hub(FIRST)
    finetune("--model", NAME, "--method", "lora")
    expected = logits("run")
    hub(SECOND, seed=1)
    assert find_adapter("run/final").revision == FIRST
    assert torch.equal(logits("run"), expected)
    export("run", "--out", "merged")
    assert relative_error(logits("merged"), expected) < 1e-5
    shutil.rmtree(first)
    assert CHANGED in export("run", "--out", "other", status=2)
    hub(40 * "c")  # the first one's weights again
    assert torch.equal(logits("run"), expected)


def _by_peft(model):
    return adapted(model, lora())


def _by_transformers(model):
    model.add_adapter(lora())
    return stir(model, only="default")


def _packed(model=None, **options):
    return tinsmith.quantize(model or AutoModelForCausalLM.from_pretrained("base"), "nf4", **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: _by_peft(tinsmith.from_pretrained("base", quantize="nf4", dtype=torch.bfloat16, device="cpu")),
        lambda: _by_transformers(tinsmith.from_pretrained("base", quantize="int8", device="cpu")),
        lambda: _by_peft(tinsmith.from_pretrained("base", device="cpu")),
        lambda: _by_peft(_packed(skip=["down_proj"])),
        lambda: _packed(_by_peft(AutoModelForCausalLM.from_pretrained("base"))),
        lambda: pickle.loads(pickle.dumps(_by_peft(_packed()))),
    ],
    ids=["peft", "transformers", "not quantized", "some layers", "quantized afterwards", "pickled"],
)
def test_an_adapter_that_is_saved_without_tinsmith_loads_as_it_was_trained(make, monkeypatch):
    publish("llama", "base")
    (model := make()).save_pretrained("adapter")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    # peft keeps the adapter of a bf16 model in fp32, and Tinsmith loads it in the model's dtype.
    assert relative_error(logits("../adapter"), logits(model)) < (0.02 if model.dtype == torch.bfloat16 else 1e-5)
    change_one_weight("../base")
    with pytest.raises(UsageError, match=CHANGED):
        logits("../adapter")


def test_each_of_several_adapters_gets_its_record():
    model = _by_peft(tinsmith.from_pretrained(publish("llama", "base"), quantize="nf4", device="cpu"))
    model.add_adapter("second", lora())
    model.save_pretrained("adapters")
    assert [find_adapter(name).quantize for name in ("adapters", "adapters/second")] == ["nf4", "nf4"]


@pytest.mark.parametrize("version", [1, 2])
def test_the_records_of_each_release(version):
    shutil.copytree(FIXTURES / "run_format_1" / "base", "base")
    model = tinsmith.from_pretrained("base", quantize="nf4", dtype=torch.bfloat16, device="cpu")
    adapted(model, lora()).save_pretrained("adapter")
    shutil.copy(FIXTURES / f"adapter_record_format_{version}.json", Path("adapter", RECORD))
    layers = tinsmith.from_pretrained("adapter", device="cpu").named_modules()
    packed = {name for name, layer in layers if hasattr(layer, "quantized")}
    if version == 1:  # all that could be packed
        assert packed == {name for name, layer in model.named_modules() if hasattr(layer, "quantized")}
    else:
        assert packed == {"model.layers.0.mlp.up_proj.base_layer"}
        assert find_adapter("adapter").fingerprint == fingerprint([Path("base/model.safetensors")])
    change_json(Path("adapter", RECORD), quantized="all")
    with pytest.raises(UsageError, match="damaged"):
        find_adapter("adapter")


def assert_names_no_folder(folder, tmp_path):
    for path in Path(folder).iterdir():
        assert os.fsencode(tmp_path.name) not in path.read_bytes(), path
        assert b"../" not in path.read_bytes() or path.suffix == ".safetensors", path


@pytest.mark.parametrize("by_path", [False, True])
def test_an_adapter_to_publish_names_its_base_on_the_hub(by_path, hub, finetune, export, tmp_path):
    snapshot = hub(FIRST)
    finetune("--model", snapshot if by_path else NAME, "--method", "lora", "--quantize", "nf4")
    export("run", "--out", "tin", "--format", "peft")
    hub(SECOND, seed=1)
    assert_names_no_folder("tin", tmp_path)
    assert torch.equal(logits("tin"), logits("run"))
    card = huggingface_hub.ModelCard.load("tin/README.md")
    assert (card.data.base_model, card.data.library_name) == (NAME, "peft")
    exec(card.text.split("```")[1].removeprefix("python"), example := {})
    expected = logits(tinsmith.from_pretrained("run", quantize="none", device="cpu"))
    assert relative_error(logits(example["model"]), expected) < 1e-5
    assert relative_error(logits(peft.AutoPeftModelForCausalLM.from_pretrained("tin")), expected) < 1e-5
    assert example["tokenizer"].chat_template == AutoTokenizer.from_pretrained(snapshot).chat_template


def test_an_adapter_to_publish_whose_base_is_a_folder(hub, finetune, export, tmp_path):
    save_tiny_model("base")
    finetune("--method", "lokr")
    assert "give its name as --model" in export("run", "--out", "unnamed", "--format", "peft")
    assert_names_no_folder("unnamed", tmp_path)
    assert (
        relative_error(logits(peft.PeftModel.from_pretrained(load_published("base"), "unnamed")), logits("run")) < 1e-5
    )
    hub(FIRST)
    export("unnamed", "--out", "named", "--format", "peft", "--model", NAME)
    config = read_json("named/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, FIRST)
    assert "is a whole model" in export("base", "--out", "other", "--format", "peft", status=2)


def test_peft_and_mlx_lm_are_sent_to_the_recorded_revision(hub, finetune, export):
    change_json(hub(FIRST) / "generation_config.json", eos_token_id=[1, 3], _from_model_config=None)
    finetune("--model", NAME, "--method", "lora")
    expected = logits("run")
    hub(SECOND, seed=1)
    assert relative_error(logits(peft.AutoPeftModelForCausalLM.from_pretrained("run/final")), expected) < 1e-5
    assert f"snapshots/{FIRST} --adapter-path" in export("run", "--out", "mlx", "--format", "mlx")


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_run_resumes_on_the_revision_that_it_began_with(method, hub, finetune):
    hub(FIRST)
    options = ("--model", NAME, "--method", method, "--keep-checkpoints", 1, "--schedule", "constant")
    finetune(*options, "--steps", 3, "--out", "unbroken")
    finetune(*options)
    hub(SECOND, seed=1)
    finetune(*options, "--steps", 3, "--resume")
    assert torch.equal(logits("run"), logits("unbroken"))


def test_a_model_that_transformers_loaded_from_the_hub_is_known_by_its_weights(hub):
    hub(FIRST)
    hub(SECOND, seed=1)
    model = adapted(tinsmith.quantize(AutoModelForCausalLM.from_pretrained(NAME, revision=FIRST), "nf4"), lora())
    model.save_pretrained("adapter")
    assert find_adapter("adapter").revision == FIRST
    assert relative_error(logits("adapter"), logits(model)) < 1e-5


def test_an_adapter_that_was_merged_and_unmerged_still_records_its_quantized_base():
    model = adapted(tinsmith.from_pretrained(save_tiny_model("base"), quantize="nf4", device="cpu"), lora())
    expected = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    model.save_pretrained("adapter")
    assert relative_error(logits("adapter"), expected) < 1e-5


def test_a_loaded_run_saves_its_adapter_which_peft_loads(finetune):
    save_tiny_model("base")
    finetune("--method", "lora")
    tinsmith.from_pretrained("run", device="cpu").save_pretrained("again")
    assert torch.equal(logits("again"), logits("run"))
    assert relative_error(logits(peft.AutoPeftModelForCausalLM.from_pretrained("again")), logits("run")) < 1e-5


def test_an_adapter_is_not_published_for_a_base_that_has_changed(finetune, export):
    save_tiny_model("base")
    finetune("--method", "lora")
    change_one_weight("base")
    assert CHANGED in export("run", "--out", "tin", "--format", "peft", status=2)


def test_the_card_of_an_adapter_with_added_tokens_loads_it(hub, export):
    hub(FIRST)
    model = AutoModelForCausalLM.from_pretrained(NAME)
    model.resize_token_embeddings(262, mean_resizing=False)
    (model := adapted(model, lora())).save_pretrained("adapter", save_embedding_layers=True)
    export("adapter", "--out", "tin", "--format", "peft")
    exec(Path("tin/README.md").read_text().split("```")[1].removeprefix("python"), example := {})
    assert relative_error(logits(example["model"]), logits(model)) < 1e-5
