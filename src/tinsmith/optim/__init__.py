"""Drop-in optimizers with 4-, 8-, 16- or 32-bit state and stochastic rounding (docs/optimizers.md)."""

from tinsmith.optim.in_backward import step_in_backward
from tinsmith.optim.optimizers import SGD, Adafactor, Adam, AdamW, AdamW4bit, AdamW8bit, Lion

__all__ = ["SGD", "Adafactor", "Adam", "AdamW", "AdamW4bit", "AdamW8bit", "Lion", "step_in_backward"]
