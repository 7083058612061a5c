"""Hands a batch to the update kernels."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tinsmith.native import library
from tinsmith.native.watchdog import end_command_buffer
from tinsmith.ops.quantization.trainable import as_stored
from tinsmith.optim.rules import AdamRule, Rule
from tinsmith.optim.state import Batch

# macOS kills a command buffer that runs long. By an M1's published bandwidth, this much takes about 40 ms.
_COMMAND_BUFFER_ELEMENTS = 1 << 28
_queued = 0  # since the last end, through all calls: a step may have a group for each layer


def step(batch: Batch, rule: Rule, non_finite: Tensor, *, emulate: bool, slice_elements: int = 0) -> None:
    """Update the batch's weights and moments, and set the flag `non_finite` if a gradient is.

    `slice_elements` is for self-tests: it makes a small tensor take several dispatches, as a huge one does.
    """
    ops, names, is_int8 = library.ops(), batch.variant.field_names, batch.variant.weights == torch.int8
    stored = list(map(as_stored, batch.weights)) if is_int8 else batch.weights
    for part in command_buffers(batch.gradients, batch.device):
        gradients, states = batch.gradients[part], batch.states[part]
        kernel, scalars = ops.adam if isinstance(rule, AdamRule) else ops.momentum, tuple[object, ...](rule)
        if factors := batch.factors:
            kernel, scalars = ops.adafactor, (factors.values, factors.places[part], factors.columns[part], *rule[:5])
        kernel.default(
            stored[part],
            gradients,
            [state[names[0]] for state in states] if names else [],
            [state[names[1]] for state in states] if len(names) > 1 else [],
            non_finite,
            [state["step"] + 1 for state in states],
            batch.indices[part],
            batch.variant.bits,
            *scalars,
            emulate,
            slice_elements,
            batch.offsets[part],
            [each.numel() for each in batch.weights[part]] if is_int8 else [],
        )
    # An op of the stable ABI does not tell autograd that it wrote to a tensor.
    torch.autograd.graph.increment_version(stored + batch.weights if is_int8 else stored)


def command_buffers(tensors: Sequence[Tensor], device: torch.device) -> Iterator[slice]:
    """Slices of the list to launch together. On MPS, it ends the command buffer whenever that holds enough."""
    global _queued
    start = 0
    if device.type == "mps":
        for index, tensor in enumerate(tensors):
            if _queued and _queued + tensor.numel() > _COMMAND_BUFFER_ELEMENTS:
                if index > start:
                    yield slice(start, index)
                end_command_buffer(device)
                start, _queued = index, 0
            _queued += tensor.numel()
    yield slice(start, None)
