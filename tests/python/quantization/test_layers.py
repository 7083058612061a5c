"""`tinsmith.quantize`, and what a user then does with the model."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, T5Config, T5EncoderModel

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.errors import UsageError
from tinsmith.nn.quantized import QuantizedLinear

from support.rows import BF16, F16, F32, random
from support.runners import REAL_GPUS
from support.tiny_model import tiny_model

FIXTURE = Path(__file__).parent / "fixtures" / "weights_format_1.safetensors"
TOKENS = torch.arange(4, 22).view(2, 9)


def perceptron(seed=0):
    model = nn.Sequential(nn.Linear(37, 90), nn.GELU(), nn.Linear(90, 11, bias=False))
    for index, parameter in enumerate(model.parameters()):
        parameter.data = random(*parameter.shape, seed=seed + index, deviation=0.2)
    return model


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, QuantizedLinear)]


@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.02), ("nf4", 0.25)])
def test_a_model_is_quantized_in_place_and_passes_gradients(runner, scheme, error):
    plain, model, calls = perceptron().to(runner.device), perceptron().to(runner.device), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    x = random(7, 37, seed=9).to(runner.device).requires_grad_()
    with runner.running("quantize", "dequantize"):
        assert tinsmith.quantize(model, scheme) is model
        results = [(y := each(x), torch.autograd.grad(y.square().sum(), x)[0]) for each in (model, plain)]
    for got, expected in zip(*results, strict=True):
        assert 0 < (got - expected).norm() < error * expected.norm()
    assert (quantized_names(model), calls) == (["0", "2"], [1])
    assert [(name, each.requires_grad) for name, each in model.named_parameters()] == [("0.bias", False)]


@pytest.mark.parametrize("tied", [True, False])
def test_heads_and_embeddings_are_left(tied):
    model = tiny_model(tie_word_embeddings=tied)
    embedding = model.model.embed_tokens.weight.clone()
    assert len(quantized_names(tinsmith.quantize(model, "nf4"))) == 14
    assert type(model.lm_head) is nn.Linear
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    classifier = AutoModelForSequenceClassification.from_config(model.config)
    assert tinsmith.quantize(classifier, "nf4").score.weight.requires_grad


def test_tied_unknown_and_skipped_layers_are_left():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.Linear(8, 8)
    normalised = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(
        nn.Embedding(8, 8), nn.Linear(8, 8), Doubling(8, 8), normalised, nn.Linear(8, 8), shared, shared
    )
    model[1].weight = model[0].weight
    assert quantized_names(tinsmith.quantize(model, "int8", skip=["4"])) == ["5"]
    assert model[5] is model[6]


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_square_and_oblong_conv1d(scheme):
    model = tiny_model("gpt2", n_inner=100).eval()
    plain = copy.deepcopy(model)
    for name in quantized_names(tinsmith.quantize(model, scheme)):
        weight, restored = plain.get_submodule(name).weight.data, model.get_submodule(name).dequantized().t()
        assert (restored - weight).norm() < 0.1 * weight.norm()
        weight.copy_(restored)
    assert len(quantized_names(model)) == 8
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
    # Once it is written to, a layer is plain again, and is saved as its model's files have it.
    for name in quantized_names(model):
        model.get_submodule(name).weight.data += 0
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)


def test_modules_that_read_their_childrens_weights_keep_working():
    encoder = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    t5 = T5EncoderModel(T5Config(vocab_size=30, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2))
    for model, run in ((encoder, lambda: encoder(random(2, 5, 32))), (t5, lambda: t5(TOKENS)[0])):
        with torch.no_grad():
            model.eval()
            expected = run()
            tinsmith.quantize(model, "int8")
            assert 0 < (run() - expected).norm() < 0.03 * expected.norm()


def test_the_weight_reads_as_a_plain_one():
    layer = tinsmith.quantize(perceptron()[0].to(BF16), "nf4")
    weight, values, x = layer.weight, layer.dequantized(), random(3, 37, dtype=BF16)
    assert (weight.shape, weight.dtype, weight.device.type, weight.requires_grad) == ((90, 37), BF16, "cpu", False)
    assert torch.equal(weight.t().float(), values.t().float())
    assert weight.tolist() == copy.deepcopy(weight).tolist() == values.tolist()
    assert torch.equal(nn.functional.linear(x, weight, bias=layer.bias), layer(x))
    assert torch.equal(layer.dequantized(F32, slice(5, 9)), layer.dequantized(F32)[5:9])
    with pytest.raises(UsageError, match="add an adapter"):
        weight.requires_grad_()
    assert isinstance(layer, QuantizedLinear)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.fill_(1e-3),
        lambda layer: nn.init.constant_(layer.weight, 1e-3),
        lambda layer: layer.weight.data.__setitem__(..., 1e-3),
        lambda layer: setattr(layer.weight, "data", torch.full((90, 37), 1e-3)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.full((90, 37), 1e-3))),
        lambda layer: layer.load_state_dict({"weight": torch.full((90, 37), 1e-3)}, strict=False),
    ],
)
def test_a_write_is_never_rounded_or_lost(write):
    write(layer := tinsmith.quantize(perceptron()[0], "nf4"))
    assert type(layer) is nn.Linear
    assert torch.equal(layer.weight, torch.full((90, 37), 1e-3))
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_weight_that_was_added_to_can_be_put_back():
    layer = tinsmith.quantize(perceptron()[0], "nf4")
    weight, expected = layer.weight.data, layer.dequantized() + 1
    weight += 1
    layer.weight.data = weight
    assert torch.equal(layer.weight, expected)


def test_a_model_without_biases_still_tells_its_device_and_dtype():
    model, other = (tinsmith.quantize(perceptron()[2:].to(device, BF16), "nf4") for device in ("cpu", "meta"))
    assert list(model.state_dict()) == ["2.weight"]
    other.load_state_dict(model.state_dict(), assign=True)
    (marker,) = other.parameters()
    assert (marker.device.type, marker.dtype, marker.numel(), marker.requires_grad) == ("cpu", BF16, 0, False)


def test_casts_and_moves_leave_the_bytes_alone():
    model = tinsmith.quantize(perceptron(), "nf4")
    quantized = model[0].quantized.clone()
    for cast, dtype in ((model.half, F16), (model.double, torch.float64), (lambda: model.type(BF16), BF16)):
        cast()
        assert model[2].weight.dtype == model(random(2, 37, dtype=dtype)).dtype == dtype
    expected = model.to(F32)(random(6, 37))
    for gpu in REAL_GPUS:
        torch.testing.assert_close(model.to(gpu.device)(random(6, 37).to(gpu.device)).cpu(), expected)
    assert torch.equal(model.cpu()[0].quantized, quantized)
    assert model.to("meta")(torch.empty(6, 37, device="meta")).shape == (6, 11)


def test_copies_and_saved_states_give_the_same_outputs(tmp_path):
    model, x, stream = tinsmith.quantize(perceptron(), "nf4"), random(6, 37), io.BytesIO()
    torch.save(model.state_dict(), stream)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    loaded, mapped = tinsmith.quantize(perceptron(5), "int8"), tinsmith.quantize(perceptron(5).to("meta"), "nf4")
    loaded.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    mapped.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded, mapped):
        assert torch.equal(other(x), model(x))
        assert other[0].scheme == "nf4"
        assert other[0].quantized.data_ptr() != model[0].quantized.data_ptr()


def test_save_pretrained_reloads_and_is_never_mistaken_for_a_plain_model(tmp_path):
    model = tinsmith.quantize(tiny_model(tie_word_embeddings=True, dtype=BF16), "nf4").eval()
    model.save_pretrained(tmp_path)
    loaded = tinsmith.from_pretrained(tmp_path, device="cpu")
    assert quantized_names(loaded) == quantized_names(model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()), rtol=0, atol=0)
    with pytest.raises(RuntimeError):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_format_1_is_read_and_written_as_it_was_released(runner, scheme):
    stored = safetensors.torch.load_file(FIXTURE)
    layer = QuantizedLinear(stored[scheme].to(runner.device), None, F32)
    assert torch.equal(layer.dequantized().cpu(), stored[f"{scheme}_values"])
    # A run that is resumed quantizes its base again.
    again = QuantizedLinear.from_weight(stored["weight"].to(runner.device), None, scheme)
    assert torch.equal(again.quantized.cpu(), stored[scheme])


def test_states_that_do_not_fit_are_refused():
    model = tinsmith.quantize(perceptron(), "nf4")
    state = model.state_dict()
    newer = state["0.weight"].clone()
    newer[4] = 2
    wrong = {"format 2.*upgrade": newer, "damaged": state["0.weight"][:-1], "shape": state["2.weight"]}
    for message, weight in wrong.items():
        with pytest.raises(RuntimeError, match=f"0.weight: .*{message}"):
            model.load_state_dict({**state, "0.weight": weight})
    with pytest.raises(RuntimeError, match=r"Missing.*2\.weight"):
        model.load_state_dict({name: value for name, value in state.items() if name != "2.weight"})


def test_mistakes_are_named_and_change_nothing():
    model = perceptron()
    model[2].weight.data[3, 3] = torch.nan
    for message, arguments, options in (
        ("'int8' or 'nf4'", (model, "fp8"), {}),
        ("nn.Module", ("a name", "nf4"), {}),
        ("no layer", (nn.Conv2d(3, 3, 3), "nf4"), {}),
        ("no module's name", (model, "nf4"), {"skip": "head"}),
        ("2: .*NaN", (model, "nf4"), {}),
        ("already quantized", (tinsmith.quantize(tinsmith.quantize(perceptron(), "int8"), "int8"), "nf4"), {}),
    ):
        with pytest.raises(UsageError, match=message):
            tinsmith.quantize(*arguments, **options)
    assert not quantized_names(model)
    with pytest.raises(UsageError, match="37 wide"):
        tinsmith.quantize(perceptron(), "nf4")(torch.ones(2, 36))


def test_a_quantized_model_compiles_and_passes_the_audit():
    model, x = perceptron(), random(6, 37).requires_grad_()
    with mps_audit() as report:
        expected = torch.autograd.grad(tinsmith.quantize(model, "nf4")(x).sum(), x)
    assert not report.findings
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x), expected)
