"""A gated MLP with frozen weights, a chunk of tokens at a time. Its wide activations never exist for all of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tinsmith.native.watchdog import end_command_buffer
from tinsmith.nn.projection import Pass, Projection
from tinsmith.ops.glu import glu_backward, glu_forward

# Of one wide activation; the backward pass holds five. Each chunk unpacks the weights again, so less would be slower.
_CHUNK_BYTES = 1 << 26


@dataclass(frozen=True)
class ChunkedMLP:
    """A `Step`. Its backward pass computes the gate and the up projection again, but not the down projection."""

    widening: tuple[Projection, ...]  # the gate and the up projection, or one layer for both
    down: Projection
    activation: str

    @property
    def width(self) -> int:
        return self.down.width

    @property
    def dtype(self) -> torch.dtype:
        return self.down.dtype

    @property
    def trained(self) -> list[Tensor]:
        return [tensor for layer in (*self.widening, self.down) for tensor in layer.trained]

    def fill(self, x: Tensor, output: Tensor) -> None:
        widening, down = [Pass(layer) for layer in self.widening], Pass(self.down)
        size = 2 * self._chunk_tokens()  # less is alive than in the backward pass
        for inputs, outputs in zip(x.split(size), output.split(size), strict=True):
            down.forward(self._glu(self._widen(widening, inputs)[0]), outputs)
            end_command_buffer(x.device)

    def differentiate(self, gradient: Tensor, x: Tensor, for_x: Tensor | None) -> list[Tensor]:
        widening, down = [Pass(layer) for layer in self.widening], Pass(self.down)
        size = self._chunk_tokens()
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            self._differentiate_chunk(widening, down, gradient[rows], x[rows], None if for_x is None else for_x[rows])
            end_command_buffer(x.device)
        return [each for layer in (*widening, down) for each in layer.gradients()]

    def _differentiate_chunk(
        self, widening: list[Pass], down: Pass, gradient: Tensor, x: Tensor, for_x: Tensor | None
    ) -> None:
        halves, narrowed = self._widen(widening, x)
        inner = down.learn(gradient, self._glu(halves)) if self.down.trained else None
        for_gated = x.new_empty(halves[0].shape)
        down.pass_back(gradient, inner, for_gated)
        for_halves = list(glu_backward(for_gated, halves[0], halves[1], self.activation, self.down.backend))
        del halves, for_gated
        if len(widening) == 1:
            for_halves = [torch.cat(for_halves, dim=1)]
        for index, layer in enumerate(widening):
            inner = layer.learn(for_halves[index], x, narrowed[index])
            if for_x is not None:
                layer.pass_back(for_halves[index], inner, for_x, add=index > 0)

    def _widen(self, passes: list[Pass], x: Tensor) -> tuple[list[Tensor], list[Tensor | None]]:
        """The gate and the up projection, and each layer's narrowed input."""
        outputs = [x.new_empty((len(x), layer.width)) for layer in self.widening]
        narrowed = [each.forward(x, output) for each, output in zip(passes, outputs, strict=True)]
        return (outputs if len(outputs) == 2 else list(outputs[0].chunk(2, dim=1))), narrowed

    def _glu(self, halves: list[Tensor]) -> Tensor:
        gated: Tensor = glu_forward(halves[0], halves[1], self.activation, self.down.backend)
        return gated

    def _chunk_tokens(self) -> int:
        return chunk_tokens(sum(layer.width for layer in self.widening) // 2, self.dtype)


def chunk_tokens(inner_width: int, dtype: torch.dtype) -> int:
    """A power of two, since MPS keeps a compiled graph for every shape that it meets."""
    fitting = max(1, _CHUNK_BYTES // (inner_width * dtype.itemsize))
    return 1 << (fitting.bit_length() - 1)
