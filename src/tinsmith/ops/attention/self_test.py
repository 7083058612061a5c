"""What attention's kernels must get right on a GPU before their first use."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.routing import CPU, Op, Place
from tinsmith.ops.attention import kernel, portable
from tinsmith.ops.attention.call import Call
from tinsmith.ops.kernel import Random

# The greatest error, as a share of the greatest value.
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}


class Variant(NamedTuple):
    dtype: torch.dtype
    width: int

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}, heads up to {self.width} wide"


def variant_of(call: Call) -> Variant:
    widest = max(call.query.shape[3], call.value.shape[3])
    return Variant(call.query.dtype, next(width for width in kernel.WIDTHS if widest <= width))


def _moved(call: Call, place: Place) -> Call:
    return Call._make(field.to(place.device) if isinstance(field, Tensor) else field for field in call)


def _plain_call(random: Random, queries: int, keys: int, variant: Variant) -> Call:
    """Two heads to a key head, strided, and narrower than the variant."""
    shapes = [(1, queries, 2), (1, keys, 1), (1, keys, 1)]
    query, key, value = (random(variant.dtype, *shape, variant.width).transpose(1, 2)[..., 8:] for shape in shapes)
    return Call(query, key, value, scale=variant.width**-0.5)


def _masked_call(random: Random, queries: int, keys: int, variant: Variant) -> Call:
    call = _plain_call(random, queries, keys, variant)
    positions = torch.arange(keys, device="cpu")[None]
    present = (positions % 7 != 3) & (positions > keys // 4)
    return call._replace(
        value=call.value.masked_fill(~present[..., None], math.nan),
        bias=random(torch.float32, 1, 2, queries, keys),
        sinks=torch.tensor([5.0, 1.0], dtype=torch.float32, device="cpu"),  # above most peaks, and below
        key_mask=present,
        segments=(positions >= keys // 3).int(),
        softcap=3.0,
        diagonal=keys - queries,
        window=keys * 2 // 3,
    )


def _probe_layout(place: Place, variant: Variant) -> None:
    """Each query picks one value, exactly, if a lane holds the elements of a matrix that the kernel thinks it does."""
    count = 32
    picks = torch.arange(count, device="cpu") * 11 % count
    key = torch.eye(count, variant.width, dtype=variant.dtype, device="cpu")[None, None, picks.flip(0)]
    value = Random(CPU.device)(variant.dtype, 1, 1, count, variant.width)
    query = key[:, :, picks] * (picks[:, None] + 1)  # peaks far apart show up a reduction that mixes rows
    call = Call(query, key, value, scale=200.0)
    output, _ = kernel.forward(_moved(call, place), emulate=place.emulate)
    if not torch.allclose(output.cpu(), value[:, :, picks], rtol=1e-5, atol=1e-6):
        raise RuntimeError(
            f"self-test failed ({variant}): a matmul of permutations is wrong, as it would be if this GPU spread a "
            "matrix over its lanes in another layout"
        )


def _compare(place: Place, variant: Variant, call: Call, *, backward: bool, splits: int = 1) -> None:
    moved = _moved(call, place)
    expected, results = portable.forward(call), kernel.forward(moved, emulate=place.emulate)
    pairs = [(results[0], expected[0])]
    if backward:
        grad_output = Random(CPU.device)(variant.dtype, *expected[0].shape)
        gradients = kernel.backward(moved, grad_output.to(place.device), *results, emulate=place.emulate, splits=splits)
        pairs += zip(gradients, portable.backward(call, grad_output, *expected, bias_trains=False), strict=True)
    for name, (got, wanted) in zip(("outputs", "dQ", "dK", "dV", "the sinks' gradients"), pairs, strict=False):
        error = (got.cpu().float() - wanted.float()).abs().max()
        if not error <= _TOLERANCES[variant.dtype] * wanted.float().abs().max():
            shape = f"{call.query.shape[2]} queries and {call.key.shape[2]} keys"
            raise RuntimeError(f"self-test failed ({variant}): {name} for {shape} differ from the CPU's")


def _test(place: Place, variant: Variant) -> None:
    _probe_layout(place, variant)
    random = Random(CPU.device)
    _compare(place, variant, _plain_call(random, 9, 131, variant), backward=True)
    _compare(place, variant, _masked_call(random, 67, 70, variant), backward=True, splits=2)
    _compare(place, variant, _masked_call(random, 1, 200, variant), backward=False)


ATTENTION = Op("attention", tuple(Variant(dtype, width) for dtype in KERNEL_DTYPES for width in kernel.WIDTHS), _test)
