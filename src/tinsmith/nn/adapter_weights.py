"""What a LoRA or LoKr adapter adds to a layer's output, and its gradients. The weight delta is never built.

    LoRA: x @ (lora_b @ lora_a).T        LoKr: x @ kron(lokr_w1, lokr_w2).T, where lokr_w2 = lora_b @ lora_a

LoRA is LoKr without `lokr_w1`, so one formula serves both. A token's input is cut into a piece for each column of
`lokr_w1`. `lora_a` projects each piece to the rank ("hidden" below), `lokr_w1` mixes the pieces into one for each of
its rows, and `lora_b` projects those to the output.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class AdapterWeights(NamedTuple):
    lora_a: Tensor | None  # [rank, in]. None where lokr_w2 is one matrix, which is then lora_b.
    lokr_w1: Tensor | None  # [output pieces, input pieces]
    lora_b: Tensor  # [out, rank]

    @property
    def out_features(self) -> int:
        return len(self.lora_b) * (1 if self.lokr_w1 is None else len(self.lokr_w1))

    def scaled(self, scale: float, dtype: torch.dtype) -> "AdapterWeights":
        """In `dtype`, with the scale folded into `lora_b`."""
        lora_a, lokr_w1 = (None if each is None else each.to(dtype) for each in self[:2])
        return AdapterWeights(lora_a, lokr_w1, (self.lora_b if scale == 1 else self.lora_b * scale).to(dtype))

    def hidden(self, x: Tensor) -> Tensor:
        """From [tokens, in_features] to [tokens * input pieces, rank]."""
        if self.lora_a is None:
            return x.reshape(-1, self.lora_b.shape[1])
        return torch.mm(x.reshape(-1, self.lora_a.shape[1]), self.lora_a.t())

    def output(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens * output pieces, out]. Autograd follows it, unless it is written into `out`."""
        out = None if out is None else out.view(-1, len(self.lora_b))
        return torch.mm(_mix(hidden, self.lokr_w1), self.lora_b.t(), out=out)

    def weight_grads(self, grad_output: Tensor, x: Tensor, hidden: Tensor) -> tuple["AdapterWeights", Tensor]:
        """The gradients of the weights, and that of `hidden`."""
        pieces = grad_output.reshape(-1, len(self.lora_b))
        grad_b, grad_hidden = torch.mm(pieces.t(), _mix(hidden, self.lokr_w1)), torch.mm(pieces, self.lora_b)
        grad_a = grad_w1 = None
        if self.lokr_w1 is not None:
            rows, columns = self.lokr_w1.shape
            grad_w1 = torch.mm(_as_columns(grad_hidden, rows).t(), _as_columns(hidden, columns))
            grad_hidden = _mix(grad_hidden, self.lokr_w1.t())
        if self.lora_a is not None:
            grad_a = torch.mm(grad_hidden.t(), x.reshape(-1, self.lora_a.shape[1]))
        return AdapterWeights(grad_a, grad_w1, grad_b), grad_hidden

    def input_grad(self, grad_hidden: Tensor, grad_x: Tensor, *, add: bool) -> None:
        """Writes the gradient of the input into `grad_x`, or adds it."""
        if self.lora_a is None:
            (grad_x.add_ if add else grad_x.copy_)(grad_hidden.reshape(grad_x.shape))
        elif add:
            grad_x.view(len(grad_hidden), -1).addmm_(grad_hidden, self.lora_a)
        else:
            torch.mm(grad_hidden, self.lora_a, out=grad_x.view(len(grad_hidden), -1))


def _as_columns(pieces: Tensor, count: int) -> Tensor:
    """From [tokens * count, rank] to [tokens * rank, count]."""
    return pieces.view(-1, count, pieces.shape[1]).transpose(1, 2).reshape(-1, count)


def _mix(pieces: Tensor, lokr_w1: Tensor | None) -> Tensor:
    if lokr_w1 is None:
        return pieces
    rank = pieces.shape[1]
    mixed = torch.mm(_as_columns(pieces, lokr_w1.shape[1]), lokr_w1.t())
    return mixed.view(-1, rank, len(lokr_w1)).transpose(1, 2).reshape(-1, rank)
