"""What a language model is trained towards. The loop and the memory plan run the same object.

Each other module here is one objective, under the module's name, and sets `OBJECTIVE` to its class.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # settings are checked before torch is imported
    from torch import Tensor

    from tinsmith.models.scoring import Scorer, Tokens

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))


class Objective(ABC):
    @abstractmethod
    def summed_loss(self, scorer: "Scorer", tokens: "Tokens") -> "Tensor":
        """Run the model on a batch, and return the sum of its targets' losses as an fp32 scalar.

        The loop divides by the number of targets in the whole step. The plan calls this on the meta device, so the
        shapes of its tensors must not depend on their values. The value is also the held-out loss, which picks best/
        and stops a run early, so it must fall as the model improves.
        """


def resolve(name: str) -> str:
    """The objective that a setting's value stands for."""
    return "sft" if name == "auto" else name


def load(name: str) -> Objective:
    objective: Objective = importlib.import_module(f"{__name__}.{resolve(name)}").OBJECTIVE()
    return objective
