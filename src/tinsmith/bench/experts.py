"""The ops of one of Qwen3-30B-A3B's layers of experts, beside the torch ops that transformers runs them with."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.bench.harness import Request, Table
from tinsmith.bench.ops import Op, compare, compare_calls, queued_calls
from tinsmith.ops import experts
from tinsmith.ops.quantization import SCHEMES, QuantizedLayout, dequantize_weight, quantize_weight

_WIDTH, _EXPERT_WIDTH, _CHOICES = 2048, 768, 8
_SIZES = {"cuda": (2048, 128), "mps": (2048, 32), "cpu": (128, 16)}  # tokens, and experts


def run(request: Request) -> Iterator[Table]:
    device, dtype = request.device, request.dtype
    tokens, count = _SIZES.get(device.type, _SIZES["cpu"])
    indices = torch.rand(tokens, count).topk(_CHOICES).indices.to(device)
    sizes = f"{_CHOICES} of {count} experts"

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    def table(name: str, width: str, contenders: dict[str, Callable[..., Tensor]], *inputs: Tensor) -> Table:
        op = Op(name, f"{sizes}, {width}", contenders, inputs)
        return replace(compare(request, op, tokens, calls=queued_calls(device)), case=name)

    sorting = {
        "tinsmith": lambda: experts.sort_pairs(indices, count).words[1 : count + 1],
        "eager torch": lambda: _sort(indices, count)[1],
    }
    yield compare_calls(request, "Sorting", f"{tokens:,} tokens, {sizes}", sorting)

    # Weights that NF4 holds exactly, so that every contender has the same.
    layouts = {scheme: QuantizedLayout(bits, count * 2 * _EXPERT_WIDTH, _WIDTH) for scheme, bits in SCHEMES.items()}
    nf4 = quantize_weight(random(count * 2 * _EXPERT_WIDTH, _WIDTH), "nf4")
    matrix = dequantize_weight(nf4, layouts["nf4"], dtype)
    stored = {"int8": quantize_weight(matrix, "int8"), "nf4": nf4}
    weight, x, shape = matrix.unflatten(0, (count, -1)), random(tokens, _WIDTH), f"{2 * _EXPERT_WIDTH:,} x {_WIDTH:,}"

    def frozen(chosen: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
        routing = experts.sort_pairs(chosen, count)

        def quantized(scheme: str) -> Callable[[Tensor], Tensor]:
            return lambda x: experts.quantized_expert_matmul(x, routing, stored[scheme], layouts[scheme])

        plain = {name: partial(each, weight=weight) for name, each in _matmuls(chosen, count).items()}
        return plain | {f"tinsmith {scheme}": quantized(scheme) for scheme in stored}

    yield table("Trained matmul", shape, _matmuls(indices, count), x, weight)
    yield table("Frozen matmul", shape, frozen(indices), x)
    decoding = {name: partial(each, x[:1]) for name, each in frozen(indices[:1]).items()}
    yield compare_calls(request, "Decoding one token", f"{sizes}, {shape}", decoding)

    gating = {"tinsmith": lambda gate_up: experts.expert_glu(gate_up, experts.Gate()), "eager torch": _glu}
    yield table("SwiGLU", f"width {_EXPERT_WIDTH:,}", gating, random(tokens, _CHOICES, 2 * _EXPERT_WIDTH))
    combining = {"tinsmith": experts.combine, "eager torch": lambda rows, weights: (rows * weights[..., None]).sum(1)}
    yield table("Combining", f"width {_WIDTH:,}", combining, random(tokens, _CHOICES, _WIDTH), random(tokens, _CHOICES))


def _sort(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The pairs in the order of their experts, and where each expert's end."""
    ordered, order = indices.flatten().sort()
    return order, torch.histc(ordered.float(), count, 0, count).cumsum(0, dtype=torch.int32)


def _matmuls(indices: Tensor, count: int) -> dict[str, Callable[..., Tensor]]:
    """Each takes the tokens and the experts' weights, and gives its rows in the tokens' order. None has to sort."""
    routing, (order, ends) = experts.sort_pairs(indices, count), _sort(indices, count)
    sources = order // _CHOICES

    def unsorted(rows: Tensor) -> Tensor:
        return torch.empty_like(rows).index_copy_(0, order, rows).view(*indices.shape, -1)

    def loop(x: Tensor, weight: Tensor) -> Tensor:
        groups = zip(x[sources].tensor_split(ends[:-1].tolist()), weight.unbind(), strict=True)
        return unsorted(torch.cat([functional.linear(rows, own) for rows, own in groups if len(rows)]))

    return {
        "tinsmith": lambda x, weight: experts.expert_matmul(x, routing, weight),
        "torch's grouped_mm": lambda x, weight: unsorted(functional.grouped_mm(x[sources], weight.mT, offs=ends)),
        "torch, an expert at a time": loop,
    }


def _glu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up
