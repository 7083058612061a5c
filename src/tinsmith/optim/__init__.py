"""Drop-in optimizers with 4-, 8-, 16- or 32-bit state and stochastic rounding (docs/optimizers.md)."""

from tinsmith.optim.adam import Adam, AdamW, AdamW4bit, AdamW8bit
from tinsmith.optim.in_backward import step_in_backward

__all__ = ["Adam", "AdamW", "AdamW4bit", "AdamW8bit", "step_in_backward"]
