"""How tokens are chosen. This module is light, so that a mistake is found before torch is even imported."""

import math
from dataclasses import dataclass

from tinsmith.errors import Phrase, Setting, UsageError

SEED_LIMIT = 2**32


@dataclass(frozen=True)
class Sampling:
    """The default is greedy. A `repetition_penalty` of None is the model's own."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        penalty = self.repetition_penalty
        for name, holds, rule in (
            ("temperature", 0 <= self.temperature < math.inf, "a finite number above 0, or 0 for the likeliest token"),
            ("top_k", 0 <= self.top_k < 2**63, "a number of tokens, or 0 for all"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", 0 <= self.seed < SEED_LIMIT, f"from 0 to {SEED_LIMIT - 1}"),
            ("repetition_penalty", penalty is None or 0 < penalty < math.inf, "above 0, such as 1.1, or 1 for none"),
        ):
            if not holds:
                raise UsageError(Phrase("{} must be {}, not {}", Setting(name), rule, getattr(self, name)))
