"""An adapter's term, `x @ kron(mix, last @ first).T`, and its gradients. The matrix itself is never built.

LoRA has no `mix`, and LoKr may have no `first`. An input is cut into as many pieces as `mix` has columns; `first`
narrows each piece, `mix` combines them into new pieces, and `last` widens those.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    first: Tensor | None
    mix: Tensor | None
    last: Tensor

    def scaled(self, scale: float, dtype: torch.dtype) -> "Factors":
        first, mix = (None if each is None else each.to(dtype) for each in self[:2])
        return Factors(first, mix, (self.last if scale == 1 else self.last * scale).to(dtype))

    def narrow(self, x: Tensor) -> Tensor:
        """A row for each piece of the [tokens, width] input."""
        if self.first is None:
            return x.reshape(-1, self.last.shape[1])
        return torch.mm(x.reshape(-1, self.first.shape[1]), self.first.t())

    def term(self, x: Tensor) -> Tensor:
        """In ops that autograd follows."""
        return torch.mm(_mixed(self.narrow(x), self.mix), self.last.t()).view(*x.shape[:-1], self._output_width())

    def write_term(self, narrowed: Tensor, output: Tensor) -> None:
        torch.mm(_mixed(narrowed, self.mix), self.last.t(), out=output.view(-1, len(self.last)))

    def differentiate(self, gradient: Tensor, x: Tensor, narrowed: Tensor) -> tuple["Factors", Tensor]:
        """The gradients of the factors, and that of `narrowed`."""
        pieces = gradient.reshape(-1, len(self.last))
        for_last, inner = torch.mm(pieces.t(), _mixed(narrowed, self.mix)), torch.mm(pieces, self.last)
        for_first = for_mix = None
        if self.mix is not None:
            for_mix = torch.mm(_across(inner, len(self.mix)).t(), _across(narrowed, self.mix.shape[1]))
            inner = _mixed(inner, self.mix.t())
        if self.first is not None:
            for_first = torch.mm(inner.t(), x.reshape(-1, self.first.shape[1]))
        return Factors(for_first, for_mix, for_last), inner

    def write_input_gradient(self, inner: Tensor, output: Tensor, *, add: bool) -> None:
        """`inner` is the gradient of `narrowed`."""
        if self.first is None:
            (output.add_ if add else output.copy_)(inner.reshape(output.shape))
        elif add:
            output.view(len(inner), -1).addmm_(inner, self.first)
        else:
            torch.mm(inner, self.first, out=output.view(len(inner), -1))

    def _output_width(self) -> int:
        return len(self.last) * (1 if self.mix is None else len(self.mix))


def _across(pieces: Tensor, count: int) -> Tensor:
    """A column for each of a token's `count` pieces."""
    return pieces.view(-1, count, pieces.shape[1]).transpose(1, 2).reshape(-1, count)


def _mixed(pieces: Tensor, mix: Tensor | None) -> Tensor:
    if mix is None:
        return pieces
    width = pieces.shape[1]
    combined = torch.mm(_across(pieces, mix.shape[1]), mix.t())
    return combined.view(-1, width, len(mix)).transpose(1, 2).reshape(-1, width)
