"""A frozen linear layer and its adapter as one node of autograd, which saves little but the input.

The adapter's output is written first and the frozen matmul scales it and adds to it, so neither takes a pass of its
own. A step of short rows waits for the host, so no torch call is made that would change nothing.
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinsmith.ops.quantization import QuantizedLayout, quantized_matmul
from tinsmith.ops.quantization.warpgroups import matmul_in_warpgroups
from tinsmith.ops.registration import direct_apply


class AdapterWeights(NamedTuple):
    """What a LoRA or LoKr adapter adds to a layer's output, and its gradients. The weight delta is never built.

        LoRA: x @ (lora_b @ lora_a).T        LoKr: x @ kron(lokr_w1, lokr_w2).T, where lokr_w2 = lora_b @ lora_a

    LoRA is LoKr without `lokr_w1`, so one formula serves both. A token's input is cut into a piece for each column of
    `lokr_w1`. `lora_a` projects each piece to the rank ("hidden" below), `lokr_w1` mixes the pieces into one for each
    of its rows, and `lora_b` projects those to the output.
    """

    lora_a: Tensor | None  # [rank, in]. None where lokr_w2 is one matrix, which is then lora_b.
    lokr_w1: Tensor | None  # [output pieces, input pieces]
    lora_b: Tensor  # [out, rank]

    @property
    def out_features(self) -> int:
        return len(self.lora_b) * (1 if self.lokr_w1 is None else len(self.lokr_w1))

    def to(self, dtype: torch.dtype) -> "AdapterWeights":
        cast: list[Any] = [each if each is None or each.dtype == dtype else each.to(dtype=dtype) for each in self]
        return AdapterWeights(*cast)

    def hidden(self, x: Tensor) -> Tensor:
        """From [tokens, in_features] to [tokens * input pieces, rank]."""
        if self.lora_a is None:
            return _cut(x, self.lora_b.shape[1])
        return torch.mm(_cut(x, self.lora_a.shape[1]), self.lora_a.t())

    def output(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens * output pieces, out]. Autograd follows it, unless it is written into `out`."""
        out = None if out is None else _cut(out, self.lora_b.shape[0])
        return torch.mm(_mix(hidden, self.lokr_w1), self.lora_b.t(), out=out)

    def add_output(self, hidden: Tensor, total: Tensor, scale: float) -> None:
        _cut(total, self.lora_b.shape[0]).addmm_(_mix(hidden, self.lokr_w1), self.lora_b.t(), alpha=scale)

    def weight_grads(
        self, grad_output: Tensor, x: Tensor, hidden: Tensor, scale: float
    ) -> tuple["AdapterWeights", Tensor]:
        """The gradients of the weights, times `scale`, and that of `hidden`."""

        def gradient(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
            return torch.addmm(weight, left.t(), right, beta=0, alpha=scale)  # the weight only gives the shape

        pieces = _cut(grad_output, self.lora_b.shape[0])
        grad_b, grad_hidden = gradient(self.lora_b, pieces, _mix(hidden, self.lokr_w1)), torch.mm(pieces, self.lora_b)
        grad_a = grad_w1 = None
        if self.lokr_w1 is not None:
            rows, columns = self.lokr_w1.shape
            grad_w1 = gradient(self.lokr_w1, _as_columns(grad_hidden, rows), _as_columns(hidden, columns))
            grad_hidden = _mix(grad_hidden, self.lokr_w1.t())
        if self.lora_a is not None:
            grad_a = gradient(self.lora_a, grad_hidden, _cut(x, self.lora_a.shape[1]))
        return AdapterWeights(grad_a, grad_w1, grad_b), grad_hidden

    def input_grad(self, grad_hidden: Tensor, grad_x: Tensor, alpha: float | None = None) -> None:
        """Writes the gradient of the input into the contiguous `grad_x`, or adds `alpha` times it."""
        if self.lora_a is None:
            gradient = grad_hidden.reshape(grad_x.shape)
            grad_x.copy_(gradient) if alpha is None else grad_x.add_(gradient, alpha=alpha)
        elif alpha is None:
            torch.mm(grad_hidden, self.lora_a, out=_cut(grad_x, self.lora_a.shape[1]))
        else:
            _cut(grad_x, self.lora_a.shape[1]).addmm_(grad_hidden, self.lora_a, alpha=alpha)


def _cut(tensor: Tensor, width: int) -> Tensor:
    """Into rows of that width. It is a view if the tensor is contiguous."""
    return tensor if tensor.shape[1:] == (width,) else tensor.reshape(-1, width)


def _as_columns(pieces: Tensor, count: int) -> Tensor:
    """From [tokens * count, rank] to [tokens * rank, count]."""
    return pieces.view(-1, count, pieces.shape[1]).transpose(1, 2).reshape(-1, count)


def _mix(pieces: Tensor, lokr_w1: Tensor | None) -> Tensor:
    if lokr_w1 is None:
        return pieces
    rank = pieces.shape[1]
    mixed = torch.mm(_as_columns(pieces, lokr_w1.shape[1]), lokr_w1.t())
    return mixed.view(-1, rank, len(lokr_w1)).transpose(1, 2).reshape(-1, rank)


class ManualOp(abc.ABC):
    """A function of each token and of some `trained` tensors, whose explicit backward needs little but the input."""

    out_features: int
    dtype: torch.dtype  # of its matmuls and its output
    trained: list[Tensor]

    @abc.abstractmethod
    def begin(self, x: Tensor) -> tuple[Tensor | None, Callable[[Tensor], object]]:
        """For [tokens, in_features]: a tensor to keep for backward, if any, and what fills [tokens, out_features]."""

    @abc.abstractmethod
    def backward(self, grad_output: Tensor, x: Tensor, kept: Tensor | None, grad_x: Tensor | None) -> list[Tensor]:
        """Fills `grad_x` if there is one, and returns the gradients of `trained`."""

    def __call__(self, x: Tensor) -> Tensor:
        x = x if x.dtype == self.dtype else x.to(self.dtype)
        with torch.no_grad(), torch._C._DisableAutocast():
            kept, fill = self.begin(_rows(x))
        # The node saves its input first, and its output is filled afterwards. A checkpoint stops recomputing once it
        # has all that was saved, so an op that ends a checkpoint is not computed twice.
        output: Tensor = _apply_node(self, x, kept, *self.trained)
        with torch.no_grad(), torch._C._DisableAutocast():
            fill(_rows(output.detach()))
        return output


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: ManualOp, x: Tensor, kept: Tensor | None, *trained: Tensor) -> Tensor:
        ctx.op = op
        ctx.save_for_backward(x, kept, *trained)  # the last for autograd's check that they have not changed since
        return x.new_empty((*x.shape[:-1], op.out_features))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # once_differentiable can silently drop a term of the second derivative
            raise RuntimeError("Tinsmith's adapter layers have no double backward; leave out create_graph=True")
        x, kept, *_ = ctx.saved_tensors
        grad_x = x.new_empty(x.shape) if ctx.needs_input_grad[1] else None
        with torch._C._DisableAutocast():
            grads = ctx.op.backward(_rows(grad_output), _rows(x), kept, None if grad_x is None else _rows(grad_x))
        return None, grad_x, None, *grads


_apply_node = direct_apply(_Node)


def _rows(tensor: Tensor) -> Tensor:
    return _cut(tensor.contiguous(), tensor.shape[-1])


@dataclass
class FrozenLinear(ManualOp):
    """`x @ weight.T + bias + scale * adapter(x)`, in which only the adapter trains."""

    weight: Tensor  # [out, in], or quantized bytes with a `layout`
    layout: QuantizedLayout | None
    bias: Tensor | None
    adapter: AdapterWeights | None
    scale: float
    dtype: torch.dtype
    backend: str

    def __post_init__(self) -> None:
        self.out_features = len(self.weight) if self.layout is None else self.layout.rows
        self.trained = [each for each in self.adapter or () if each is not None]

    def begin(self, x: Tensor) -> tuple[Tensor | None, Callable[[Tensor], object]]:
        """LoRA's hidden activation is kept, since it is only as wide as the rank. LoKr's can be far wider."""
        work = LinearPass(self)
        hidden = work.hidden(x)
        keeps = self.adapter is not None and self.adapter.lokr_w1 is None
        return hidden if keeps else None, functools.partial(work.forward, x, hidden=hidden)

    def backward(self, grad_output: Tensor, x: Tensor, kept: Tensor | None, grad_x: Tensor | None) -> list[Tensor]:
        work = LinearPass(self)
        grad_hidden = work.accumulate_grads(grad_output, x, kept)
        if grad_x is not None:
            work.input_grad(grad_output, grad_hidden, grad_x)
        return work.trained_grads()


class LinearPass:
    """One forward or backward pass of a `FrozenLinear`, which may take the tokens a chunk at a time."""

    def __init__(self, layer: FrozenLinear) -> None:
        self._layer = layer
        self._adapter = None if layer.adapter is None else layer.adapter.to(layer.dtype)
        self._chunk_grads: list[AdapterWeights] = []

    def hidden(self, x: Tensor) -> Tensor | None:
        return None if self._adapter is None else self._adapter.hidden(x)

    def forward(self, x: Tensor, output: Tensor, hidden: Tensor | None = None) -> Tensor | None:
        """Fills `output`, and returns the adapter's hidden activation."""
        hidden, bias = self.hidden(x) if hidden is None else hidden, self._layer.bias
        if self._matmul_in_warpgroups(x, hidden, output, transposed=False):
            return hidden
        if bias is not None and self._layer.layout is None:  # the matmul adds it, which saves a pass
            torch.addmm(bias.to(x.dtype), x, self._layer.weight.to(x.dtype).t(), out=output)
            if self._adapter is not None and hidden is not None:
                self._adapter.add_output(hidden, output, self._layer.scale)
            return hidden
        if self._adapter is not None and hidden is not None:
            self._adapter.output(hidden, output)
        self._frozen_matmul(x, output, transposed=False, beta=None if hidden is None else self._layer.scale)
        if bias is not None:
            output.add_(bias.to(output.dtype))
        return hidden

    def accumulate_grads(self, grad_output: Tensor, x: Tensor, hidden: Tensor | None = None) -> Tensor | None:
        """Adds these tokens to the adapter's gradients, and returns the gradient of its hidden activation."""
        if self._adapter is None:
            return None
        hidden = self._adapter.hidden(x) if hidden is None else hidden
        grads, grad_hidden = self._adapter.weight_grads(grad_output, x, hidden, self._layer.scale)
        self._chunk_grads.append(grads)
        return grad_hidden

    def input_grad(self, grad_output: Tensor, grad_hidden: Tensor | None, grad_x: Tensor, *, add: bool = False) -> None:
        """Writes the gradient of the input into `grad_x`, or adds it."""
        if not add and self._matmul_in_warpgroups(grad_output, grad_hidden, grad_x, transposed=True):
            return
        beta = 1.0 if add else None
        if self._adapter is not None and grad_hidden is not None:
            self._adapter.input_grad(grad_hidden, grad_x, self._layer.scale if add else None)
            beta = 1.0 if add else self._layer.scale
        self._frozen_matmul(grad_output, grad_x, transposed=True, beta=beta)

    def trained_grads(self) -> list[Tensor]:
        """The gradients of `layer.trained`. Those of the chunks add up in fp32."""
        by_weight: list[Any] = [grads for grads in zip(*self._chunk_grads, strict=True) if grads[0] is not None]
        sums = [grads[0] if len(grads) == 1 else torch.stack(grads).float().sum(0) for grads in by_weight]
        pairs = zip(sums, self._layer.trained, strict=True)
        return [total if total.dtype == each.dtype else total.to(dtype=each.dtype) for total, each in pairs]

    def _matmul_in_warpgroups(self, x: Tensor, hidden: Tensor | None, output: Tensor, *, transposed: bool) -> bool:
        """Whether one kernel has filled the output, for the weight, the bias and the adapter."""
        layer, adapter, lora = self._layer, self._adapter, None
        if adapter is not None:
            factor = adapter.lora_a if transposed else adapter.lora_b
            if hidden is None or factor is None or adapter.lokr_w1 is not None:
                return False
            lora = hidden, factor, float(layer.scale)
        bias = None if transposed else layer.bias
        return layer.layout is not None and matmul_in_warpgroups(
            output, x, layer.weight, layer.layout.bits, layer.backend, transposed=transposed, bias=bias, lora=lora
        )

    def _frozen_matmul(self, x: Tensor, output: Tensor, *, transposed: bool, beta: float | None) -> None:
        """Adds to `beta` times the output, or without one overwrites it."""
        layer = self._layer
        if layer.layout is not None:
            total, beta = (output.zero_(), 1.0) if beta is None else (output, beta)
            quantized_matmul(
                x, layer.weight, layer.layout, layer.backend, transposed=transposed, add_to=total, beta=beta
            )
            return
        weight = layer.weight if layer.weight.dtype == x.dtype else layer.weight.to(x.dtype)
        if beta is None:
            torch.mm(x, weight if transposed else weight.t(), out=output)
        else:
            output.addmm_(x, weight if transposed else weight.t(), beta=beta)
