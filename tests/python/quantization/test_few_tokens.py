"""The kernels of decoding, on every back end, against float64."""

import random as seeded

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.native import library
from tinsmith.nn.adapter_layers import decode_together
from tinsmith.ops.quantization import quantized_linear
from tinsmith.ops.quantization.few_tokens import Layer, Lora, few_token_matmuls

from support.quantized_weights import each_scheme, packed_on, read
from support.rows import BF16, F32, assert_rounded_once, each_dtype, random
from support.runners import CPU


@pytest.fixture
def kernels(every_runner):
    if not every_runner.counted_as:
        pytest.skip("these kernels have no portable path")
    return every_runner


def shifted(tensor, offset, device):
    """The same values, from an address that is `offset` elements past an aligned one."""
    return F.pad(tensor.flatten(), (offset, 0)).to(device)[offset:].view(tensor.shape)


@pytest.mark.parametrize("scheme", ["int8", "nf4", "plain"])
@each_dtype
def test_any_call_is_rounded_once(kernels, scheme, dtype):
    if scheme == "plain" and kernels.counted_as != "cpu":
        pytest.skip("a GPU leaves plain weights to torch")
    draw = seeded.Random(f"{scheme} {dtype}")

    def made(*shape, dtype=dtype, deviation=1.0):
        values = random(*shape, dtype=dtype, deviation=deviation, seed=draw.randrange(1000))
        return shifted(values, draw.choice([0, 0, 0, 0, 1]), kernels.device)

    def made_layer(rows, columns):
        """With its whole weight in float64."""
        if scheme == "plain":
            weight, layout = made(rows, columns, deviation=columns**-0.5), None
        else:
            weight, layout = packed_on(kernels, rows, columns, scheme)
        whole, lora = read(weight) if layout else weight.cpu().double(), None
        if rank := draw.choice([0, 0, 1, 8, 16, 21]):
            lora_a = made(rank, columns, dtype=draw.choice([dtype, F32]), deviation=columns**-0.5)
            lora_b = made(rows, rank, dtype=draw.choice([dtype, F32]), deviation=rank**-0.5)
            lora = Lora(lora_a, lora_b, draw.choice([0.5, 0.75]))
            whole = whole + lora.scale * lora_b.cpu().double() @ lora_a.cpu().double()
        return Layer(weight, layout, draw.choice([None, made(rows)]), lora), whole

    for tokens in (1, 2, 3, 8, 9, 16) if kernels.slow else (1, 1, 1, *range(1, 17)):
        columns = draw.choice([64 * draw.randint(1, 70)] * 3 + [32 * draw.randint(1, 9), draw.randint(1, 300)])
        layers, wholes = zip(
            *(made_layer(draw.randint(1, 40), columns) for _ in range(draw.randint(1, 2))), strict=True
        )
        x = made(tokens, columns)
        with kernels.running("quantized_matmul", *{"lora_hidden" for each in layers if each.lora}):
            outputs = few_token_matmuls(x, layers, kernels.backend)
        for got, layer, whole in zip(outputs, layers, wholes, strict=True):
            exact = F.linear(x.cpu().double(), whole, None if layer.bias is None else layer.bias.cpu().double())
            assert_rounded_once(got.cpu(), exact, dtype, size=4)


@each_scheme
def test_a_row_does_not_depend_on_the_others(kernels, scheme):
    weight, layout = packed_on(kernels, 21, 2304, scheme)
    x = random(16, 2304).to(kernels.device)
    x[1], x[9, 5] = torch.nan, torch.inf
    with kernels.running("quantized_matmul"):
        whole = quantized_linear(x, weight, layout)
        assert whole.isfinite().all(1).tolist() == [row not in (1, 9) for row in range(16)]
        # In fp32, which shows every difference, a GPU gives one or two rows to another kernel.
        for first, end in ((2, 9), (10, 13), *([(0, 1)] if kernels.counted_as == "cpu" else [])):
            assert torch.equal(quantized_linear(x[first:end], weight, layout), whole[first:end])


@each_scheme
def test_a_group_takes_several_rounds_of_a_tall_weight(kernels, scheme):
    rows, columns = (16421, 2112) if kernels.device.type != "cpu" else (4117, 64)
    weight, layout = packed_on(kernels, rows, columns, scheme)
    x, bias = random(3, columns, dtype=BF16), random(rows, dtype=BF16, seed=1)
    with kernels.running("quantized_matmul"):
        got = quantized_linear(x.to(kernels.device), weight, layout, bias.to(kernels.device))
    assert_rounded_once(got.cpu(), F.linear(x.double(), read(weight), bias.double()), BF16, size=4)


def adapted(dtype, lora_dtype, device, **options):
    torch.manual_seed(0)
    model = tinsmith.quantize(nn.Sequential(nn.Linear(128, 24, dtype=dtype)), "nf4")
    config = peft.LoraConfig(r=8, lora_alpha=4, target_modules=["0"], init_lora_weights=False, **options)
    layer = peft.inject_adapter_in_model(config, model).eval().to(device)[0]
    for part in (layer.lora_A, layer.lora_B):
        part.to(lora_dtype)
    return layer


@each_dtype
def test_a_layer_with_lora_decodes_in_two_launches(runner, dtype):
    for lora_dtype in {dtype, F32}:
        layer = adapted(dtype, lora_dtype, runner.device, lora_dropout=0.5)
        x = random(5, 1, 128, dtype=dtype).to(runner.device)
        with runner.running("quantized_matmul", "lora_hidden"), torch.no_grad(), mps_audit() as report:
            got = layer(x).cpu()
        assert not report.findings
        lora_a, lora_b = (part["default"].weight.detach().cpu().double() for part in (layer.lora_A, layer.lora_B))
        base = layer.base_layer
        exact = F.linear(x.cpu().double(), read(base.quantized) + 0.5 * lora_b @ lora_a, base.bias.cpu().double())
        if runner.counted_as:
            assert_rounded_once(got, exact, dtype, size=4)
        else:
            torch.testing.assert_close(got.double(), exact, rtol=0, atol=8 * max(torch.finfo(dtype).eps, 1e-6))


def test_layers_with_one_input_share_their_launches(kernels):
    layers = [adapted(BF16, F32, kernels.device) for _ in range(3)]
    layers[1] = layers[1].base_layer
    x = random(8, 128, dtype=BF16).to(kernels.device)
    assert decode_together(layers, x) is None  # with gradients
    with torch.no_grad():
        expected = [layer(x) for layer in layers]
        before = [kernels.launches(op) for op in ("quantized_matmul", "lora_hidden")]
        assert all(map(torch.equal, decode_together(layers, x), expected))
        launches = [kernels.launches("quantized_matmul") - before[0], kernels.launches("lora_hidden") - before[1]]
        assert launches == ([3, 2] if kernels.counted_as == "cpu" else [1, 1])
        assert decode_together(layers, x.repeat(3, 1)) is None
        assert decode_together(layers, x[:, :64]) is None
        layers[1].register_forward_hook(lambda *_: None)
        assert decode_together(layers, x) is None


@pytest.mark.parametrize(("lora_dtype", "options"), [(F32, {"use_dora": True}), (BF16, {})])
def test_other_adapters_decode_in_peft(lora_dtype, options):
    layer, x = adapted(F32, lora_dtype, "cpu", **options), random(3, 128)
    before = CPU.launches("lora_hidden")
    with CPU.active(), torch.no_grad():
        assert torch.equal(layer(x), peft.tuners.lora.Linear.forward(layer, x))
    assert CPU.launches("lora_hidden") == before


def test_the_kernels_refuse_what_would_leave_their_buffers():
    weight, layout = packed_on(CPU, 10, 24, "nf4")
    empty = torch.empty

    def matmul(x=(2, 24), output=(2, 10), bias=0, hidden=None, lora_b=None, weights=(weight,), bits=layout.bits):
        adapter = [[empty(0) if each is None else each] for each in (hidden, lora_b)]
        library.ops().quantized_matmul_kernel(empty(x), weights, [empty(bias)], *adapter, [empty(output)], bits, False)

    def project(lora_a, hidden):
        library.ops().lora_hidden_kernel(empty(2, 24), [lora_a], [hidden], 1.0, False)

    matmul(bias=10, hidden=empty(2, 4), lora_b=empty(10, 4))
    calls = [
        lambda: matmul(output=(10,)),
        lambda: matmul(output=(2, 11)),
        lambda: matmul(x=(2, 64)),
        lambda: matmul(bias=9),
        lambda: matmul(weights=(weight, weight)),
        lambda: matmul(weights=(empty(9, 24),), bits=0),
        lambda: matmul(weights=(empty(10, 24, dtype=BF16),), bits=0),
        lambda: matmul(x=(17, 24), output=(17, 10)),
        lambda: matmul(hidden=empty(2, 4)),
        lambda: matmul(hidden=empty(1, 4), lora_b=empty(10, 4)),
        lambda: matmul(hidden=empty(2, 4), lora_b=empty(9, 4)),
        lambda: matmul(hidden=empty(2, 4, dtype=BF16), lora_b=empty(10, 4)),
        lambda: matmul(hidden=empty(2, 4), lora_b=empty(10, 4, dtype=BF16)),
        lambda: project(empty(4, 23), empty(2, 4)),
        lambda: project(empty(4, 24), empty(2, 3)),
        lambda: project(empty(4, 24, dtype=BF16), empty(2, 4)),
    ]
    for call in calls:
        with pytest.raises((RuntimeError, ValueError), match=r"must|wrong size"):
            call()
