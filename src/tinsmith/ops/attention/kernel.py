"""Hands a call to the kernel (csrc/ops/attention.cpp)."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.native.dtypes import KERNEL_DTYPES
from tinsmith.native.watchdog import end_command_buffer
from tinsmith.ops.attention.call import Call, empty_gradients, empty_results

WIDTHS = (64, 128, 256, 512)

_WIDTH_MULTIPLE = 8
_ALIGNMENT = 16  # bytes
_MOST_ROW_STRIDE = 2**27
# As in csrc/core/attention.h.
_TERMS_PER_QUERY = 4
_SINK_TERM = 3
# A slice takes about 35 ms on an M1, whose 8 cores do 2 TFLOP/s. No later Mac has slower cores.
_SLICE_OPERATIONS_PER_CORE = 2**33
_LEAST_CORES = 8
_KEYS_PER_CORE = 192  # three groups, so that short ones make up for the long ones of a causal mask
_LEAST_SPLIT_ROWS = 2048  # for fewer, adding up the splits takes longer than they save

_metal_slice: int | None = None


@contextlib.contextmanager
def as_on_metal(operations: int = 0) -> Iterator[None]:
    """Use Metal's tiles and slices on CUDA too, to test and time them. Tests can give a slice's `operations`."""
    global _metal_slice
    before, _metal_slice = _metal_slice, operations
    try:
        yield
    finally:
        _metal_slice = before


@functools.cache
def _cores(device: torch.device) -> int:
    cores = 0  # which is also what a virtual Mac reports
    if device.type == "cuda":
        cores = torch.cuda.get_device_properties(device).multi_processor_count
    elif device.type == "mps":
        with contextlib.suppress(RuntimeError):
            cores = torch.backends.mps.get_core_count()
    return max(cores, _LEAST_CORES)


def slice_operations(device: torch.device) -> int:
    """How much work may lie between two ends of the command buffer. An M1's share would leave a larger GPU idle."""
    return _cores(device) * _SLICE_OPERATIONS_PER_CORE


def _head_splits(call: Call) -> int:
    """Among how many groups to share a key head's query heads, so that the pass for dK and dV fills the GPU."""
    batch, key_heads, keys, _ = call.key.shape
    heads = call.query.shape[1] // key_heads
    if heads * call.query.shape[2] < _LEAST_SPLIT_ROWS:
        return 1
    wanted = _KEYS_PER_CORE * _cores(call.key.device) / (batch * key_heads * keys)
    return next(each for each in range(1, heads + 1) if heads % each == 0 and each >= min(wanted, heads))


def unsupported(call: Call, *, bias_trains: bool) -> str | None:
    """What the kernel cannot do of this call."""
    if call.dropout:
        return "dropout"
    if bias_trains:
        return "the gradient of a bias"
    if call.query.dtype not in KERNEL_DTYPES:
        return str(call.query.dtype)
    for width in (call.query.shape[3], call.value.shape[3]):
        if width % _WIDTH_MULTIPLE or width > WIDTHS[-1]:
            return f"heads of width {width}, only multiples of {_WIDTH_MULTIPLE} up to {WIDTHS[-1]}"
    if call.query.is_cuda and torch.cuda.get_device_capability(call.query.device) < (8, 0):
        return "cards before compute capability 8.0"
    return None


def forward(call: Call, *, emulate: bool) -> tuple[Tensor, Tensor]:
    output, statistics = empty_results(call)
    call = _readable(call)
    splits = library.ops()._attention_splits(*call[:3], call.diagonal, call.window, emulate)
    scratch = [statistics.new_empty(splits, *tensor.shape) for tensor in (output, statistics) if splits]
    _run(call, None, output, statistics, scratch, emulate)
    return output, statistics


def backward(
    call: Call, grad_output: Tensor, output: Tensor, statistics: Tensor, *, emulate: bool, splits: int | None = None
) -> list[Tensor]:
    grad_query, *sums = gradients = empty_gradients(call)
    splits = 1 if output.is_cpu and not emulate else splits or _head_splits(call)
    parts = sums if splits == 1 else [_batches_like(each, splits) for each in sums]
    statistics = _copy_unless(statistics.is_contiguous(), statistics)  # a saved-tensor hook may change its layout
    terms = statistics.new_empty(*statistics.shape[:3], _TERMS_PER_QUERY)
    _run(_readable(call), aligned(grad_output), aligned(output), statistics, [terms, grad_query, *parts], emulate)
    if splits > 1:
        for total, each in zip(sums, parts, strict=True):
            torch.sum(_flat(each).view(splits, -1), 0, out=_flat(total))
    return gradients if call.sinks is None else [*gradients, terms[..., _SINK_TERM].sum((0, 2))]


def _batches_like(dense: Tensor, count: int) -> Tensor:
    return dense.new_empty_strided((count * len(dense), *dense.shape[1:]), (dense[0].numel(), *dense.stride()[1:]))


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _run(
    call: Call, grad_output: Tensor | None, output: Tensor, statistics: Tensor, others: list[Tensor], emulate: bool
) -> None:
    run_slice = library.ops()._attention_slice
    inputs = (*call[:7], call.scale, call.softcap, call.diagonal, call.window)
    has_own_tiles = output.is_cuda and _metal_slice is None
    operations = None if has_own_tiles else _metal_slice or slice_operations(output.device)
    progress = 0
    while progress := run_slice(*inputs, grad_output, output, statistics, others, operations, emulate, progress):
        end_command_buffer(output.device)


def _readable(call: Call) -> Call:
    bias = call.bias
    if bias is not None and bias.dtype not in (torch.bool, torch.float32, call.query.dtype):
        bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())].float()
    sinks, key_mask, segments = (None if each is None else each.contiguous() for each in call[4:7])
    query, key, value = map(aligned, call[:3])
    return Call(query, key, value, bias, sinks, key_mask, segments, *call[7:])


def aligned(heads: Tensor) -> Tensor:
    """The tensor itself, unless its rows cannot be read 16 bytes at a time."""
    batch, head, row, column = heads.stride()
    return _copy_unless(column == 1 and row < _MOST_ROW_STRIDE, heads, batch | head | row)


def _copy_unless(has_layout: bool, tensor: Tensor, strides: int = 0) -> Tensor:
    """A contiguous copy, unless the tensor has the right layout, and its start and those strides are aligned."""
    address = tensor.data_ptr() if tensor.is_cuda else 0  # on MPS it is no address
    is_aligned = (address | (int(tensor.storage_offset()) | strides) * tensor.element_size()) % _ALIGNMENT == 0
    return tensor if has_layout and is_aligned else tensor.clone(memory_format=torch.contiguous_format)
