"""What a language model is trained towards. The loop and the memory plan run the same object.

Each other module here is one objective, under the module's name, and sets `OBJECTIVE` to its class.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # settings are checked before torch is imported
    from torch import Tensor

    from tinsmith.models.scoring import Scorer, Tokens

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))
DEFAULT_BETA = 0.1
# The objectives that learn from preferences, with AdamW's default rate for each method.
PREFERENCE_RATES = {
    "dpo": {"full": 5e-6, "lora": 5e-5, "lokr": 2.5e-4},
    "kto": {"full": 5e-6, "lora": 5e-5, "lokr": 2.5e-4},
    "orpo": {"full": 1e-5, "lora": 1e-4, "lokr": 5e-4},
}


class Objective(ABC):
    @abstractmethod
    def summed_loss(self, scorer: "Scorer", tokens: "Tokens") -> "Tensor":
        """Run the model on a batch, and return the sum of its targets' losses as an fp32 scalar.

        The loop divides by the number of targets in the whole step. The plan calls this on the meta device, so the
        shapes of its tensors must not depend on their values. The value is also the held-out loss, which picks best/
        and stops a run early, so it must fall as the model improves.
        """


class Verdicts(NamedTuple):
    """What is known of a batch's rows before the model runs. The numbers are of the whole step."""

    reference: "Tensor"  # [rows, 2]: the starting model's log-probability of a row's answer, and of a pair's second
    is_good: "Tensor"  # [rows], of answers by themselves
    divergence: float  # from the reference, as estimated on mismatched answers; only without pairs
    chosen_targets: float  # the mean number in a chosen sample, with those of its prompt


class Preference(Objective):
    """An objective over judged answers. Its loss is a sum over rows, each a pair or one answer."""

    takes_pairs = True
    has_reference = True
    scores_prompts = False  # whether a chosen answer's prompt has targets too

    def __init__(self, beta: float | None = None) -> None:
        self.beta = beta or DEFAULT_BETA

    @abstractmethod
    def judge(self, scorer: "Scorer", tokens: "Tokens", verdicts: Verdicts) -> tuple["Tensor", "Tensor"]:
        """The summed loss, and each row's margin, which is above 0 where the model agrees with the verdict."""

    def summed_loss(self, scorer: "Scorer", tokens: "Tokens") -> "Tensor":
        """With made-up verdicts, which is enough for the plan."""
        known = tokens.labels.new_zeros(tokens.samples // (2 if self.takes_pairs else 1), 2).float()
        return self.judge(scorer, tokens, Verdicts(known, known[:, 0] == 0, 0.0, 1.0))[0]


def resolve(name: str) -> str:
    """The objective that a setting's value stands for, unless the data has verdicts."""
    return "sft" if name == "auto" else name


def load(name: str, beta: float | None = None) -> Objective:
    kind: type[Objective] = importlib.import_module(f"{__name__}.{resolve(name)}").OBJECTIVE
    return kind(beta) if issubclass(kind, Preference) else kind()
