"""A gated MLP with frozen weights, a chunk of tokens at a time. Its wide activations never exist for all the tokens."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tinsmith.native.watchdog import end_command_buffer
from tinsmith.nn.frozen_linear import FrozenLinear, LinearPass, ManualOp
from tinsmith.ops.glu import glu_backward, glu_forward

# Of one wide activation; backward holds five. Each chunk dequantizes the weights again, so less would be slower.
_CHUNK_BYTES = 1 << 26


def chunk_tokens(intermediate_size: int, dtype: torch.dtype) -> int:
    """The tokens in a chunk: a power of two, since MPS keeps a compiled graph for every shape that it meets."""
    fitting = max(1, _CHUNK_BYTES // (intermediate_size * dtype.itemsize))
    return 1 << (fitting.bit_length() - 1)


class ChunkedMLP(ManualOp):
    """`down(glu(gate(x), up(x)))`. Backward recomputes each chunk's gate and up, but not its down projection.

    `gate_up` holds the two layers, or one whose output is their two halves.
    """

    def __init__(self, gate_up: list[FrozenLinear], down: FrozenLinear, activation: str) -> None:
        self._gate_up, self._down, self._activation = gate_up, down, activation
        self._chunk_tokens = chunk_tokens(sum(layer.out_features for layer in gate_up) // 2, down.dtype)
        self.out_features, self.dtype = down.out_features, down.dtype
        self.trained = [tensor for layer in (*gate_up, down) for tensor in layer.trained]

    def begin(self, x: Tensor) -> tuple[None, Callable[[Tensor], None]]:
        return None, functools.partial(self._forward, x)

    def _forward(self, x: Tensor, output: Tensor) -> None:
        gate_up, down = list(map(LinearPass, self._gate_up)), LinearPass(self._down)
        size = 2 * self._chunk_tokens  # fewer activations are alive than in backward
        for inputs, outputs in zip(x.split(size), output.split(size), strict=True):
            down.forward(self._glu(*self._gate_and_up(gate_up, inputs)[:2]), outputs)
            end_command_buffer(x.device)

    def backward(self, grad_output: Tensor, x: Tensor, kept: Tensor | None, grad_x: Tensor | None) -> list[Tensor]:
        gate_up, down = list(map(LinearPass, self._gate_up)), LinearPass(self._down)
        for start in range(0, len(x), self._chunk_tokens):
            rows = slice(start, start + self._chunk_tokens)
            self._backward_chunk(gate_up, down, grad_output[rows], x[rows], None if grad_x is None else grad_x[rows])
            end_command_buffer(x.device)
        return [grad for layer in (*gate_up, down) for grad in layer.trained_grads()]

    def _backward_chunk(
        self, gate_up: list[LinearPass], down: LinearPass, grad_output: Tensor, x: Tensor, grad_x: Tensor | None
    ) -> None:
        gate, up, hiddens = self._gate_and_up(gate_up, x)
        grad_hidden = down.accumulate_grads(grad_output, self._glu(gate, up)) if self._down.trained else None
        grad_gated = x.new_empty(gate.shape)
        down.input_grad(grad_output, grad_hidden, grad_gated)
        grads = list(glu_backward(grad_gated, gate, up, self._activation, self._down.backend))
        del gate, up, grad_gated
        if len(gate_up) == 1:
            grads = [torch.cat(grads, dim=1)]
        for index, layer in enumerate(gate_up):
            grad_hidden = layer.accumulate_grads(grads[index], x, hiddens[index])
            if grad_x is not None:
                layer.input_grad(grads[index], grad_hidden, grad_x, add=index > 0)

    def _gate_and_up(self, passes: list[LinearPass], x: Tensor) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """Both, and the hidden activation of each layer's adapter."""
        outputs = [x.new_empty((len(x), layer.out_features)) for layer in self._gate_up]
        hiddens = [each.forward(x, output) for each, output in zip(passes, outputs, strict=True)]
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=1)
        return gate, up, hiddens

    def _glu(self, gate: Tensor, up: Tensor) -> Tensor:
        gated: Tensor = glu_forward(gate, up, self._activation, self._down.backend)
        return gated
