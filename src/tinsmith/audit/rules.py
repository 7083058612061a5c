"""The verdicts on one op or call, attention aside."""

import math
from collections.abc import Iterator, Sequence

import torch

from tinsmith import split_k
from tinsmith.audit import dtypes, installed, kernels
from tinsmith.audit.dtypes import dtype_name
from tinsmith.audit.report import Kind, Problem

_BYTE_LIMIT = 2**32
_GIB = 2**30
_ON_THE_CPU = "run this step on the CPU (`.cpu()` before it, `.to(device)` after)"
_KEY_PREFIXES = {
    torch.strided: "",
    torch.sparse_coo: "Sparse",
    **dict.fromkeys((torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc), "SparseCsr"),
}

_PRODUCTS = ("convolution", "mm", "bmm", "mv", "dot", "addmm", "addmv", "addbmm", "baddbmm")
# torch ships no record of which MPS kernels promote their operands. These do not: they raise, abort the process or
# misread memory. Each name maps to the first torch that mends it.
_NEVER = None
_OPS_OF_ONE_DTYPE = {**dict.fromkeys(_PRODUCTS, _NEVER), "native_batch_norm": "2.12"}
# Judged as Python calls: a convolution checks its bias before any op runs, the CPU splits `linear` into ops that
# promote, and MPS's autocast widens `layer_norm` where the CPU's does not.
_CALLS_OF_ONE_DTYPE = {**dict.fromkeys(("conv1d", "conv2d", "conv3d", "linear"), _NEVER), "layer_norm": "2.14"}
# The index of the left factor. Products with a vector, grouped ones and convolutions run other kernels.
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "addbmm": 1, "baddbmm": 1}
# Where MPS has an fp8 dtype, it is for storage and scaled products. These are pointwise, but only move or compare.
_NO_ARITHMETIC = ("clone", "eq", "ne", "where", "masked_fill")


def missing_kernel(op: str, inputs: Sequence[torch.Tensor]) -> Iterator[Problem]:
    # An op on a sparse and a dense tensor goes to the sparse kernel.
    key = max(map(_dispatch_key, inputs), key=len, default="MPS")
    if kernels.runs_on_mps(op, key):
        return
    if op.startswith("aten::"):
        message = f"{installed.VERSION} has no {key} kernel for this op: it raises, or falls back to the CPU."
        yield Problem("missing-op", message, f"Use another op, or {_ON_THE_CPU}.")
    else:
        message = f"This custom op has no {key} kernel in the build that is installed here."
        yield Problem("missing-op", message, f"Check that its macOS build registers one, or {_ON_THE_CPU}.")


def missing_dtype(tensors: Sequence[torch.Tensor]) -> Iterator[Problem]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        if dtypes.exists_on_mps(dtype):
            continue
        message = f"MPS has no {dtype_name(dtype)} in {installed.VERSION}."
        if dtype in (torch.float64, torch.complex128):
            narrower = "complex64" if dtype.is_complex else "float32"
            yield Problem("float64", message, f"Use {narrower}, or {_ON_THE_CPU}.")
        elif dtype.itemsize == 1:
            yield Problem("float8", message, "Use bfloat16 or float16, or store the values as int8 with a scale.")
        else:
            yield Problem("dtype", message, f"Use a 32-bit dtype, or {_ON_THE_CPU}.")


def float8_arithmetic(op: str, tags: Sequence[torch.Tag], inputs: Sequence[torch.Tensor]) -> Iterator[Problem]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in inputs):
        stored = dtype.is_floating_point and dtype.itemsize == 1 and dtypes.exists_on_mps(dtype)
        if stored and (op in _PRODUCTS or (torch.Tag.pointwise in tags and op not in _NO_ARITHMETIC)):
            message = f"MPS stores {dtype_name(dtype)} in {installed.VERSION}, but does no plain arithmetic in it."
            yield Problem("float8", message, "Cast to bfloat16 or float16 first.")


def too_large(tensors: Sequence[torch.Tensor]) -> Iterator[Problem]:
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel() * tensor.element_size() >= _BYTE_LIMIT:
            yield from too_large_shape(() if tensor.is_nested else tensor.shape, tensor.dtype)
            return


def too_large_shape(shape: Sequence[int], dtype: torch.dtype) -> Iterator[Problem]:
    size = math.prod(shape) * dtype.itemsize
    if size >= _BYTE_LIMIT:
        yield Problem(
            "too-large",
            f"A {dtype_name(dtype)} tensor of shape {list(shape)} takes {size / _GIB:.1f} GiB. "
            "From 2^32 bytes on, MPS ops can abort the process or return wrong values.",
            "Work in chunks below 4 GiB: a smaller batch, shorter sequences or a few heads at a time.",
        )


def long_product(op: str, inputs: Sequence[torch.Tensor]) -> Iterator[Problem]:
    if op in _LEFT_FACTOR:
        left, right = inputs[_LEFT_FACTOR[op] :][:2]
        if split_k.is_long(left, right):
            remedy = "Call `tinsmith.device()` first, after which such sums are split"
            remedy += ", and use `bmm` and `sum` here." if op == "addbmm" else "; or sum fewer terms at a time."
            yield long_sum(left.shape[-1], remedy)


def long_sum(terms: int, remedy: str) -> Problem:
    return Problem(
        "long-sum",
        f"This matmul sums over {terms:,} terms. From {split_k.LONG_SUM:,} on, an M1 or M2 can return wrong values, "
        "or take a kernel that is 6 to 10 times slower.",
        remedy,
    )


def mixed_op(op: str, inputs: Sequence[torch.Tensor]) -> Iterator[Problem]:
    return _mixed(_OPS_OF_ONE_DTYPE, op, inputs)


def mixed_call(function: str, inputs: Sequence[torch.Tensor]) -> Iterator[Problem]:
    if not torch.is_autocast_enabled("cpu"):
        yield from _mixed(_CALLS_OF_ONE_DTYPE, function, inputs)


def complex_op(op: str, inputs: Sequence[torch.Tensor]) -> Iterator[Problem]:
    if any(tensor.is_complex() for tensor in inputs) and dtypes.refuses_complex(op):
        yield Problem(
            "complex",
            f"{installed.VERSION} does not support this op for complex tensors on MPS.",
            f"Work on the real and imaginary parts (`torch.view_as_real`), or {_ON_THE_CPU}.",
        )


def refused_dtype(function: str, variants: Sequence[str], dtype: torch.dtype) -> Iterator[Problem]:
    """`variants` are the call's string arguments: torch's tests name `pad(mode="reflect")` "padreflect"."""
    if dtypes.exists_on_mps(dtype) and any(dtypes.refuses(function + each, dtype) for each in ("", *variants)):
        kind: Kind = "complex" if dtype.is_complex else "dtype"
        instead = "Work on the real and imaginary parts" if dtype.is_complex else "Cast to float32 first"
        message = f"{installed.VERSION} does not support this op for {dtype_name(dtype)} on MPS."
        yield Problem(kind, message, f"{instead}, or {_ON_THE_CPU}.")


def uneven_pooling(op: str, arguments: Sequence[object]) -> Iterator[Problem]:
    match op, arguments:
        case "_adaptive_avg_pool2d", (torch.Tensor() as image, [int() as height, int() as width]) if height and width:
            sizes = list(zip(image.shape[-2:], (height, width), strict=True))
            even = all(old % new == 0 for old, new in sizes) or all(new % old == 0 for old, new in sizes)
            if not even and dtypes.fails_for_some_arguments("adaptive_avg_pool2d"):
                yield Problem(
                    "arguments",
                    f"MPS cannot pool {list(image.shape[-2:])} to {[height, width]} in {installed.VERSION}: "
                    "one size must be a multiple of the other.",
                    f"Resize or pad the input to a multiple of the output, or {_ON_THE_CPU}.",
                )


def _mixed(table: dict[str, str | None], name: str, inputs: Sequence[torch.Tensor]) -> Iterator[Problem]:
    if name not in table or (table[name] is not _NEVER and torch.__version__ >= str(table[name])):
        return
    present = dict.fromkeys(dtype_name(tensor.dtype) for tensor in inputs)
    if len(present) > 1:
        yield Problem(
            "mixed-dtypes",
            f"The operands are {' and '.join(present)}. MPS does not promote them here: it raises, aborts or misreads.",
            "Cast the input, the weight and the bias to one dtype.",
        )


def _dispatch_key(tensor: torch.Tensor) -> str:
    if tensor.is_nested:
        return "NestedTensorMPS"
    return "QuantizedMPS" if tensor.is_quantized else _KEY_PREFIXES.get(tensor.layout, "") + "MPS"
