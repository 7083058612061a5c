"""Adafactor in float64, as its paper (Shazeer and Stern, 2018) has it, with a step size that is given."""

import torch


class Adafactor64:
    """For one matrix. A vector's second moment is not factored."""

    def __init__(self, *, beta2=0.999, beta2_decay=-1.0, eps=1e-30, clip_threshold=1.0):
        self._options, self._steps = (beta2, beta2_decay, eps, clip_threshold), 0
        self.rows = self.columns = 0.0

    def direction(self, gradient):
        beta2, decay, eps, clip = self._options
        self._steps += 1
        keep, squares = min(1 - self._steps**decay, beta2), gradient.double().square() + eps
        if gradient.dim() < 2:
            self.rows = second = keep * self.rows + (1 - keep) * squares
        else:
            self.rows = keep * self.rows + (1 - keep) * squares.mean(1)
            self.columns = keep * self.columns + (1 - keep) * squares.mean(0)
            second = torch.outer(self.rows, self.columns) / self.rows.mean()
        direction = gradient / second.sqrt()
        return direction / max(1.0, direction.square().mean().sqrt() / clip)
