"""The gate projection of Llama-3-8B's MLP, quantized."""

import functools
from collections.abc import Callable, Iterator
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.backends import current_backend
from tinsmith.bench.harness import Request, Row, Table, check_close
from tinsmith.bench.measuring import copy_bytes_per_millisecond, median_milliseconds
from tinsmith.bench.ops import compare_calls, in_plain_torch
from tinsmith.devices import has_fast_bf16
from tinsmith.nn.quantized import QuantizedLinear
from tinsmith.ops.quantization import SCHEMES, quantize_weight
from tinsmith.ops.quantization.few_tokens import Layer, Lora, few_token_matmuls

_SHAPE = (14336, 4096)
_QUANTIZED_ROWS = 1024  # a weight is quantized in pieces anyway
_RANK = 16
_QUEUED_CALLS = 20  # as in a model, the host runs ahead of a GPU
_MOST_ERROR = 0.12  # against the 16-bit layer; NF4's own is 0.09

_Layer = Callable[[Tensor], Tensor]
_Contender = tuple[Callable[[], Tensor], int]  # with the bytes that it must move


def run(request: Request) -> Iterator[Table]:
    device = request.device
    bandwidth = copy_bytes_per_millisecond(device)
    weight = torch.randn(_SHAPE, dtype=torch.bfloat16, device=device)
    layers = {f"tinsmith {scheme}": QuantizedLinear.from_weight(weight, None, scheme) for scheme in SCHEMES}
    peer = functools.cache(lambda: peer_layer(weight))
    calls = 1 if device.type == "cpu" else _QUEUED_CALLS

    def table(title: str, contenders: dict[str, _Contender]) -> Table:
        expected = next(iter(contenders.values()))[0]().float()

        def measure(contender: _Contender) -> Row:
            action, moved = contender
            check_close(action().float(), expected, _MOST_ERROR)
            return Row(milliseconds=median_milliseconds(action, device, calls), floor_milliseconds=moved / bandwidth)

        return Table(f"{title}, bf16, {_SHAPE[0]:,} x {_SHAPE[1]:,}", request.rows(measure, contenders), title)

    nf4_bytes = layers["tinsmith nf4"].quantized.nbytes
    dequantizing: dict[str, _Contender] = {
        "a 16-bit copy": (weight.clone, 2 * weight.nbytes),
        **{name: (layer.dequantized, weight.nbytes + layer.quantized.nbytes) for name, layer in layers.items()},
        "nf4 in plain torch": (in_plain_torch(layers["tinsmith nf4"].dequantized), weight.nbytes + nf4_bytes),
        "bitsandbytes nf4": (lambda: _peer_dequantized(peer()), weight.nbytes + nf4_bytes),
    }
    yield table("Dequantizing", dequantizing)
    rows = weight[:_QUANTIZED_ROWS]
    quantize = functools.partial(quantize_weight, rows, "nf4")
    quantizing: dict[str, Callable[[], Tensor]] = {
        "tinsmith nf4": quantize,
        "nf4 in plain torch": in_plain_torch(quantize),
    }
    yield compare_calls(request, "Quantizing", f"bf16, {len(rows):,} x {_SHAPE[1]:,}", quantizing)

    def matmuls(step: Callable[[_Layer], Tensor], floor: bool) -> dict[str, _Contender]:
        functions: dict[str, tuple[_Layer, int]] = {
            "16-bit torch": (lambda x: functional.linear(x, weight), weight.nbytes),
            **{name: (layer, layer.quantized.nbytes) for name, layer in layers.items()},
            "bitsandbytes nf4": (lambda x: peer()(x), nf4_bytes),
        }
        return {name: (functools.partial(step, each), size * floor) for name, (each, size) in functions.items()}

    batch, token = (weight.new_empty(count, 1, _SHAPE[1]).normal_() for count in (8, 1))
    yield table("Decoding one token", matmuls(torch.no_grad()(lambda layer: layer(token)), floor=True))
    yield table("Decoding 8 tokens", matmuls(torch.no_grad()(lambda layer: layer(batch)), floor=True))

    lora_a, lora_b = (weight.new_empty(shape).normal_() for shape in ((_RANK, _SHAPE[1]), (_SHAPE[0], _RANK)))
    lora = Lora(lora_a, lora_b, _RANK**-0.5)
    adapted: dict[str, _Contender] = {
        "16-bit torch": (lambda: functional.linear(batch, weight) + _adapter_output(batch, lora), weight.nbytes),
        **{
            name: (functools.partial(_adapted, each, batch, lora), each.quantized.nbytes)
            for name, each in layers.items()
        },
    }
    yield table("Decoding 8 tokens with LoRA", adapted)

    tokens = 2048 if device.type != "cpu" else 256 if has_fast_bf16(device) else 16
    x = weight.new_empty(tokens, _SHAPE[1]).normal_().requires_grad_()
    grad_output = weight.new_empty(tokens, _SHAPE[0]).normal_()
    training = matmuls(lambda layer: torch.autograd.grad(layer(x), x, grad_output)[0], floor=False)
    yield table(f"Forward and backward, {tokens:,} tokens", training)


def _adapter_output(x: Tensor, lora: Lora) -> Tensor:
    return functional.linear(functional.linear(x, lora.lora_a), lora.lora_b) * lora.scale


def _adapted(layer: QuantizedLinear, x: Tensor, lora: Lora) -> Tensor:
    """As an adapter's layer computes it, without peft."""
    outputs = few_token_matmuls(x, [Layer(layer.quantized, layer.layout, None, lora)], current_backend())
    return outputs[0] if outputs else layer(x) + _adapter_output(x, lora)


def peer_layer(weight: Tensor) -> Any:
    """In the NF4 of bitsandbytes, with its scales quantized too."""
    layers = resolve_name("bitsandbytes:nn")
    options = {"compress_statistics": True, "quant_type": "nf4"}
    layer = layers.Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, device="meta", **options)
    layer.weight = layers.Params4bit(weight, requires_grad=False, module=layer, **options)
    return layer.to(weight.device)


def _peer_dequantized(layer: Any) -> Any:
    return resolve_name("bitsandbytes.functional:dequantize_4bit")(layer.weight, layer.weight.quant_state)
