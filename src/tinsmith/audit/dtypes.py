"""Which dtypes MPS has, and which of them each op refuses."""

import ast
import functools
import re
from collections.abc import Iterator

import torch

from tinsmith.audit import installed

# torch's tests list these as failures for reasons other than a refusal: bincount's sample has float64 weights, and
# the MPS kernel's own check turns down 16-bit floats for 3-d transposed convolutions only.
_NOT_REFUSALS = {"bincount": None, "conv_transpose2d": torch.bfloat16}
_METAL_HEADER = "torch/include/c10/metal/common.h"
_MPS_TESTS = "torch/testing/_internal/common_mps.py"
_FAILURES = "UNIMPLEMENTED_XFAILLIST"
# What MPS has had since before torch 2.11. The header adds to these.
_LONG_STANDING = (torch.float16, torch.bfloat16, torch.float32, torch.complex32, torch.complex64)
_METAL_TYPE = re.compile(r"^\s*_\((\w+), \d+", re.MULTILINE)
_TESTED_OP = re.compile(r"""(?<!ForeachFunc)Info\(\s*['"]([\w.]+)['"]""")  # those are named without `_foreach_`
_TESTED_VARIANT = re.compile(r"""variant_test_name=['"](\w+)['"]""")


def gaps() -> Iterator[str]:
    """What the audit cannot learn from this torch."""
    if not _metal_types():
        yield f"{_METAL_HEADER} lists no dtypes here, so every fp8 dtype counts as missing."
    if not _test_lists().get(_FAILURES):
        yield f"{_MPS_TESTS} lists no failures here, so the dtypes that single ops refuse went unchecked."


def exists_on_mps(dtype: torch.dtype) -> bool:
    if dtype in _LONG_STANDING or not (dtype.is_floating_point or dtype.is_complex):
        return True
    return dtype_name(dtype) in _metal_types()


def refuses(function: str, dtype: torch.dtype) -> bool:
    """Whether torch's tests expect a function such as `conv2d` or `linalg_inv` to fail on MPS for this dtype."""
    if dtype.is_complex and function in _test_lists().get("UNSUPPORTED_COMPLEX_OPS", ()):
        return True
    refused = _test_lists().get(_FAILURES, {}).get(function)
    # An entry with no dtypes, or with float32, is about some arguments, or about a kernel that is missing altogether.
    if not refused or torch.float32 in refused or _NOT_REFUSALS.get(function, torch.float32) in (None, dtype):
        return False
    return dtype in refused


def fails_for_some_arguments(function: str) -> bool:
    failures = _test_lists().get(_FAILURES, {})
    return function in failures and failures[function] is None


@functools.cache
def refuses_complex(op: str) -> bool:
    """The same for an aten op. Older torch lists the ops that do take complex numbers, among those that it tests."""
    supported = _test_lists().get("SUPPORTED_COMPLEX_OPS")
    if supported is None:
        return refuses(op, torch.complex64)
    tests = installed.read("torch/testing/_internal/common_methods_invocations.py")
    if op not in map(_function_name, _TESTED_OP.findall(tests)):
        return False
    return not any(op + variant in supported for variant in ("", *_TESTED_VARIANT.findall(tests)))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _metal_types() -> frozenset[str]:
    return frozenset(name.lower() for name in _METAL_TYPE.findall(installed.read(_METAL_HEADER)))


@functools.cache
def _test_lists() -> dict[str, dict[str, set[torch.dtype] | None]]:
    """Each list of ops in torch's MPS tests. They are parsed, since the module defines them only on a Mac."""
    lists: dict[str, dict[str, set[torch.dtype] | None]] = {}
    for node in ast.walk(ast.parse(installed.read(_MPS_TESTS))):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                lists.setdefault(name, _entries(value))
    return lists


def _entries(literal: ast.expr) -> dict[str, set[torch.dtype] | None]:
    pairs: list[tuple[ast.expr | None, ast.expr]] = []
    if isinstance(literal, ast.Set):
        pairs = [(key, ast.Constant(None)) for key in literal.elts]
    elif isinstance(literal, ast.Dict):
        pairs = list(zip(literal.keys, literal.values, strict=True))
    return {_function_name(str(key.value)): _dtypes(value) for key, value in pairs if isinstance(key, ast.Constant)}


def _dtypes(literal: ast.expr) -> set[torch.dtype] | None:
    """Every dtype named, on either side of a test of the macOS version."""
    named = (getattr(torch, node.attr, None) for node in ast.walk(literal) if isinstance(node, ast.Attribute))
    return {dtype for dtype in named if isinstance(dtype, torch.dtype)} or None


def _function_name(test_name: str) -> str:
    return test_name.removeprefix("nn.functional.").replace(".", "_")
