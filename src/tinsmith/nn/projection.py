"""A frozen linear layer and its adapter as one step of autograd, which saves only the input.

The adapter's term is written first and the large product adds to it, so no pass over the output is spent on the sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tinsmith.nn.factors import Factors
from tinsmith.ops.quantization import Packing, multiply


class Step(Protocol):
    """A function of [tokens, width] inputs and of some trained tensors, with its gradients written by hand."""

    @property
    def width(self) -> int:
        """Of the output."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def trained(self) -> Sequence[Tensor]: ...

    def fill(self, x: Tensor, output: Tensor) -> None: ...

    def differentiate(self, gradient: Tensor, x: Tensor, for_x: Tensor | None) -> Sequence[Tensor]:
        """Fills `for_x`, and returns the gradients of `trained`."""


def run(step: Step, x: Tensor) -> Tensor:
    x = x.to(step.dtype)
    # The work comes after the saving. torch stops recomputing a checkpoint once it has all that was saved, so a step
    # that ends a checkpoint is not computed twice.
    output: Tensor = _Saving.apply(step, x, *step.trained)
    with torch.no_grad(), torch._C._DisableAutocast():
        step.fill(_rows(x), _rows(output.detach()))
    return output


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, x: Tensor, *trained: Tensor) -> Tensor:
        ctx.step = step
        ctx.save_for_backward(x, *trained)  # the latter for autograd's check that they have not changed since
        return x.new_empty((*x.shape[:-1], step.width))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # once_differentiable can drop the term of a second derivative without a word
            raise RuntimeError("Tinsmith's adapter layers cannot be differentiated twice; leave out create_graph=True")
        x, *_ = ctx.saved_tensors
        for_x = x.new_empty(x.shape) if ctx.needs_input_grad[1] else None
        with torch._C._DisableAutocast():
            others = ctx.step.differentiate(_rows(gradient), _rows(x), None if for_x is None else _rows(for_x))
        return None, for_x, *others


def _rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [out, in], or packed
    packing: Packing | None
    bias: Tensor | None
    factors: Factors | None
    scale: float
    dtype: torch.dtype  # of the products
    backend: str

    @property
    def width(self) -> int:
        return len(self.weight) if self.packing is None else self.packing.rows

    @property
    def trained(self) -> list[Tensor]:
        return [each for each in self.factors or () if each is not None]

    def fill(self, x: Tensor, output: Tensor) -> None:
        Pass(self).forward(x, output)

    def differentiate(self, gradient: Tensor, x: Tensor, for_x: Tensor | None) -> list[Tensor]:
        backward = Pass(self)
        inner = backward.learn(gradient, x)
        if for_x is not None:
            backward.pass_back(gradient, inner, for_x)
        return backward.gradients()


class Pass:
    """A projection at work, on all the tokens or on one chunk after another."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection
        factors = projection.factors
        self._factors = None if factors is None else factors.scaled(projection.scale, projection.dtype)
        self._parts: list[Factors] = []

    def forward(self, x: Tensor, output: Tensor) -> Tensor | None:
        """Fills `output`, and returns the narrowed input."""
        narrowed, bias = None, self._projection.bias
        if self._factors is not None:
            narrowed = self._factors.narrow(x)
            self._factors.write_term(narrowed, output)
        self._frozen_product(x, output, transposed=False, add=narrowed is not None)
        if bias is not None:
            output.add_(bias.to(output.dtype))
        return narrowed

    def learn(self, gradient: Tensor, x: Tensor, narrowed: Tensor | None = None) -> Tensor | None:
        """Adds these tokens to the adapter's gradients, and returns what `pass_back` needs."""
        if self._factors is None:
            return None
        part, inner = self._factors.differentiate(
            gradient, x, self._factors.narrow(x) if narrowed is None else narrowed
        )
        self._parts.append(part)
        return inner

    def pass_back(self, gradient: Tensor, inner: Tensor | None, for_x: Tensor, *, add: bool = False) -> None:
        if self._factors is not None and inner is not None:
            self._factors.write_input_gradient(inner, for_x, add=add)
        self._frozen_product(gradient, for_x, transposed=True, add=add or inner is not None)

    def gradients(self) -> list[Tensor]:
        """The chunks add up in fp32."""
        columns: list[Any] = [parts for parts in zip(*self._parts, strict=True) if parts[0] is not None]
        sums = [parts[0] if len(parts) == 1 else torch.stack(parts).float().sum(0) for parts in columns]
        if sums and self._projection.scale != 1:
            sums[-1] = sums[-1] * self._projection.scale
        return [total.to(each.dtype) for total, each in zip(sums, self._projection.trained, strict=True)]

    def _frozen_product(self, x: Tensor, output: Tensor, *, transposed: bool, add: bool) -> None:
        layer = self._projection
        if layer.packing is not None:
            total = output if add else output.zero_()
            multiply(x, layer.weight, layer.packing, layer.backend, transposed=transposed, add_to=total)
            return
        weight = layer.weight.to(x.dtype) if transposed else layer.weight.to(x.dtype).t()
        if add:
            output.addmm_(x, weight)
        else:
            torch.mm(x, weight, out=output)
