"""Loading a tensor at a time, quantized or not."""

import weakref

import pytest
import torch
from huggingface_hub.utils import are_progress_bars_disabled
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, T5Config

import tinsmith
from tinsmith.errors import UsageError
from tinsmith.models.files import stored_weights
from tinsmith.models.files.hub import Repository
from tinsmith.models.files.stored_tensor import TensorFile
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.opening import silence_logging
from tinsmith.nn.quantized import QuantizedLinear

from support.families import tokens_of
from support.tiny_model import tiny_model


def assert_same_model(found, expected, **inputs):
    ours, theirs = found.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(ours[name].dtype == theirs[name].dtype and torch.equal(ours[name], theirs[name]) for name in ours)
    assert len(list(found.parameters())) == len(list(expected.parameters()))  # the same ties
    assert torch.equal(found(tokens_of(), **inputs).logits, expected(tokens_of(), **inputs).logits)


@pytest.mark.parametrize(
    ("family", "scheme", "dtype"),
    [
        ("llama", None, torch.float32),
        ("llama", "nf4", torch.bfloat16),
        ("gemma3_text", "int8", torch.float32),
        ("gpt2", "nf4", torch.float32),
        ("gpt_neox", "int8", torch.float32),
        ("mixtral", "int8", torch.float32),  # its experts are joined as they load
    ],
)
def test_it_gives_what_loading_and_then_quantizing_gives(family, scheme, dtype, tmp_path):
    tiny_model(family).save_pretrained(tmp_path, max_shard_size="100KB")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    found = tinsmith.from_pretrained(tmp_path, quantize=scheme, dtype=dtype, device="cpu")
    assert_same_model(found, tinsmith.quantize(expected, scheme) if scheme else expected)
    assert found.name_or_path == str(tmp_path)


def test_a_model_of_another_kind(tmp_path):
    config = T5Config(vocab_size=260, d_model=32, d_kv=8, d_ff=72, num_layers=1, num_heads=4)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    found = tinsmith.from_pretrained(tmp_path, quantize="int8", device="cpu", model_class=AutoModelForSeq2SeqLM)
    expected = tinsmith.quantize(AutoModelForSeq2SeqLM.from_pretrained(tmp_path), "int8")
    assert_same_model(found, expected, decoder_input_ids=tokens_of())


def test_it_takes_the_options_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny_model(dtype=torch.bfloat16, pad_token_id=1).save_pretrained(
        tmp_path / "models--a--b" / "snapshots" / (40 * "c")
    )
    options = {"dtype": "auto", "num_labels": 3, "revision": 40 * "c", "token": False, "cache_dir": tmp_path}
    torch.manual_seed(0)
    expected = AutoModelForSequenceClassification.from_pretrained("a/b", **options)
    torch.manual_seed(0)
    found = tinsmith.from_pretrained("a/b", device="cpu", model_class=AutoModelForSequenceClassification, **options)
    assert_same_model(found, expected)
    assert (found.dtype, found.score.out_features) == (torch.bfloat16, 3)
    for wrong, words in (({"device_map": "auto"}, "`device_map` is no option"), ({"dtype": "tin"}, "`dtype` must be")):
        with pytest.raises(UsageError, match=words):
            tinsmith.from_pretrained("a/b", **options | wrong)


@pytest.mark.parametrize("head", ["equal", "different"])
def test_files_with_no_prefix_and_with_both_tied_weights(head, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): each.clone() for name, each in load_file(file).items()}
    save_file(tensors | {"lm_head.weight": tensors["wte.weight"] + (head == "different")}, file)
    expected = tinsmith.quantize(AutoModelForCausalLM.from_pretrained(tmp_path), "int8")
    assert_same_model(tinsmith.from_pretrained(tmp_path, quantize="int8", device="cpu"), expected)


def test_only_one_unquantized_weight_is_ever_in_memory(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    read, alive, counts = StoredWeights.read, weakref.WeakSet(), []

    def watched(self, key):
        tensor = read(self, key)
        if "_proj" in key:
            alive.add(tensor.untyped_storage())
            counts.append(len(alive))
        return tensor

    monkeypatch.setattr(StoredWeights, "read", watched)
    model = tinsmith.from_pretrained(tmp_path, quantize="nf4", device="cpu")
    assert counts == [1] * 14
    assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == 14


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_quantized_model_reloads_from_its_own_files(family, tmp_path):
    model = tinsmith.quantize(tiny_model(family, tie_word_embeddings=True), "nf4").eval()
    model.save_pretrained(tmp_path)
    assert_same_model(tinsmith.from_pretrained(tmp_path, device="cpu"), model)
    with pytest.raises(UsageError, match="saved as nf4"):
        tinsmith.from_pretrained(tmp_path, quantize="int8", device="cpu")
    with pytest.raises(UsageError, match="'int8', 'nf4'"):
        tinsmith.from_pretrained(tmp_path, quantize="fp8")


def test_errors_name_its_own_keywords(tmp_path):
    tiny_model(quantization_config={"quant_method": "gptq"}).config.save_pretrained(tmp_path / "gptq")
    tinsmith.quantize(tiny_model(), "nf4").save_pretrained(tmp_path / "nf4")
    for folder, quantize, setting, remedy in (
        ("", None, "location", "give `location` a folder that save_pretrained wrote"),
        ("gptq", None, "location", "give `location` the 16- or 32-bit original"),
        ("nf4", "int8", "quantize", "for `quantize='int8'`, give `location` the original"),
    ):
        with pytest.raises(UsageError) as raised:
            tinsmith.from_pretrained(tmp_path / folder, quantize=quantize, device="cpu")
        assert raised.value.setting == setting
        assert str(raised.value.remedy).startswith(remedy)


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_a_terminal_sees_the_weights_being_fetched(on_a_terminal, monkeypatch, tmp_path):
    shown = []
    silence_logging()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr("sys.stderr.isatty", lambda: on_a_terminal)
    tiny_model().save_pretrained(tmp_path)

    def download(repository, name):
        shown.append(not are_progress_bars_disabled())
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "lm_head.weight" in stored_weights.open_weights(Repository("owner/name"), None).shapes
    assert shown == [on_a_terminal]
    assert are_progress_bars_disabled()


@pytest.mark.parametrize("shape", [(), (70,), (11, 6), (3, 5, 8)], ids=str)
def test_a_weight_crosses_to_its_device_in_pieces(tmp_path, monkeypatch, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    stored, sizes, fill = StoredWeights([tmp_path / "model.safetensors"]), [], TensorFile.fill
    monkeypatch.setattr("tinsmith.models.files.stored_weights._PIECE_ELEMENTS", 40)
    monkeypatch.setattr(TensorFile, "fill", lambda file, into, at: sizes.append(into.numel()) or fill(file, into, at))
    assert torch.equal(stored.read_onto("weight", tinsmith.device(), torch.bfloat16).cpu(), weight.bfloat16())
    assert (max(sizes) <= 40, sum(sizes)) == (True, weight.numel())
