"""Private: keeps every matmul on MPS below 32,767 terms a sum, by splitting longer ones along that dimension.

From that length on, Apple's matmul on an M1 or M2 reads past its operands and adds what it finds there. torch sends
some of these calls to a kernel that is 6 to 10 times slower, and leaves the others wrong: batched ones, and those of
exactly 32,767 terms (pytorch issues 195163 and 198182).

Such sums arise in code that is not ours, such as the backward pass of `nn.Linear`. So the split stands in front of
torch's own MPS kernels in the dispatcher, below autograd and autocast, where `matmul`, `einsum` and every backward
formula end up. Tensors of other devices never reach it.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LONG_SUM = 32767
# A block of the result and a piece of each factor are held in fp32, and none has more elements than this: 16 MiB.
_MOST_ELEMENTS = 1 << 22
_MOST_SIDE = 1 << 11
_MOST_TERMS = 1 << 14

# The audit reads this, since a Mac's kernels are not there to be asked.
is_enabled = False


def enable() -> None:
    """For the rest of the process. Whatever puts Tinsmith to work calls this: choosing a device, patching, any op."""
    global is_enabled
    if not is_enabled:
        is_enabled = True
        if torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "MPS"):
            _mps_library()


@functools.cache
def _mps_library() -> torch.library.Library:
    """The cache keeps it, and so its kernels, alive."""
    library = torch.library.Library("aten", "IMPL")
    install(library, "MPS")
    return library


def install(library: torch.library.Library, dispatch_key: str) -> None:
    """Put `SPLITS` in front of a back end's kernels, for as long as `library` lives."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, split in SPLITS.items():
            kernel = _in_front_of(torch.library.get_kernel(op, dispatch_key).call_boxed, split)
            library.impl(op, kernel, dispatch_key, with_keyset=True, allow_override=True)


def _in_front_of(original: Callable[..., Any], split: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = split(*args, **kwargs)
        return original(keys, *args, **kwargs) if result is None else result

    return kernel


def is_long(left: Tensor, right: Tensor) -> bool:
    """Whether `left @ right` is at risk. Integer and complex products are not: torch has its own kernels for them."""
    return left.dim() > 0 and left.shape[-1] >= LONG_SUM and left.is_floating_point() and _has_values(left, right)


def _has_values(*tensors: Tensor) -> bool:
    return all(each.layout == torch.strided and each.numel() > 0 for each in tensors)


def _are_alike(first: Tensor, *others: Tensor | None) -> bool:
    return all(each is None or (each.dtype, each.device) == (first.dtype, first.device) for each in others)


def _sum_in_pieces(out: Tensor, addend: Tensor | None, left: Tensor, right: Tensor, beta: float, alpha: float) -> None:
    """Sums in fp32, and rounds once. MPS has no 16-bit matmul into fp32, so the pieces are widened."""
    wide = torch.promote_types(out.dtype, torch.float32)
    height, width = (min(size, _MOST_SIDE) for size in out.shape[-2:])
    depth = min(_MOST_TERMS, 1 << (_MOST_ELEMENTS // max(height, width)).bit_length() - 1)
    batch = _MOST_ELEMENTS // (depth * max(height, width))
    add_matmul = Tensor.addmm_ if out.dim() == 2 else Tensor.baddbmm_
    for block in itertools.product(*map(_slices, out.shape, (batch, height, width)[-out.dim() :])):
        *matrices, rows, columns = block
        total = out.new_zeros(out[block].shape, dtype=wide)
        for terms in _slices(left.shape[-1], depth):
            # Copied even in fp32, since a view would keep the long strides, which MPS has also got wrong.
            pieces = left[*matrices, rows, terms], right[*matrices, terms, columns]
            add_matmul(total, *(each.to(wide, copy=True) for each in pieces), alpha=alpha)
        if addend is not None and beta != 0:
            total.add_(addend[block], alpha=beta)
        out[block].copy_(total)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _add_product(
    dims: int,
    addend: Tensor | None,
    left: Tensor,
    right: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor | None:
    if not (is_long(left, right) and left.dim() == right.dim() == dims and _are_alike(left, right, addend, out)):
        return None
    if (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
        return None
    shape = (*left.shape[:-1], right.shape[-1])
    if out is not None and out is addend and out.shape != shape:
        return None
    addend = None if addend is None else addend.expand(shape)
    out = left.new_empty(shape) if out is None else out if out.shape == shape else out.resize_(shape)
    _sum_in_pieces(out, addend, left, right, beta, alpha)
    return out


def _add_product_in_place(dims: int, total: Tensor, left: Tensor, right: Tensor, **factors: float) -> Tensor | None:
    return _add_product(dims, total, left, right, out=total, **factors)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not (is_long(x, weight) and weight.shape[1:] == x.shape[-1:] and _are_alike(x, weight, bias)):
        return None
    out = x.new_empty((*x.shape[:-1], len(weight)))
    addend = None if bias is None else _as_rows(bias.expand(out.shape))
    _sum_in_pieces(_as_rows(out), addend, _as_rows(x), weight.t(), 1, 1)
    return out


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor | None, ...] | None:
    """x's gradient sums over the outputs, and the weight's over the tokens. `mm` splits whichever is long."""
    if weight.dim() != 2 or max(weight.shape[0] * wanted[0], x.shape[:-1].numel() * any(wanted[1:])) < LONG_SUM:
        return None
    if not (_has_values(x, grad) and _are_alike(x, grad, weight)):
        return None
    grad = _as_rows(grad)
    return (
        torch.mm(grad, weight, out=grad.new_empty(len(grad), x.shape[-1])).view(x.shape) if wanted[0] else None,
        torch.mm(grad.t(), _as_rows(x), out=grad.new_empty(weight.shape)) if wanted[1] else None,
        grad.sum(0) if wanted[2] else None,
    )


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


_aten = torch.ops.aten
# Each takes its op's arguments. It returns None to leave the call to torch: a short sum, or a mistake to be reported.
# On MPS alone, `linear` and its backward pass are kernels that do not go through `mm`.
SPLITS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((_aten.mm.default, _aten.mm.out), functools.partial(_add_product, 2, None)),
    **dict.fromkeys((_aten.bmm.default, _aten.bmm.out), functools.partial(_add_product, 3, None)),
    **dict.fromkeys((_aten.addmm.default, _aten.addmm.out), functools.partial(_add_product, 2)),
    **dict.fromkeys((_aten.baddbmm.default, _aten.baddbmm.out), functools.partial(_add_product, 3)),
    _aten.addmm_.default: functools.partial(_add_product_in_place, 2),
    _aten.baddbmm_.default: functools.partial(_add_product_in_place, 3),
    _aten.linear.default: _linear,
    _aten.linear_backward.default: _linear_backward,
}
