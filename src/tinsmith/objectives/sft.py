"""Supervised fine-tuning: the cross-entropy of each trained token, given those before it."""

from torch import Tensor

from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.objectives import Objective


class SupervisedFineTuning(Objective):
    def summed_loss(self, scorer: Scorer, tokens: Tokens) -> Tensor:
        return scorer.cross_entropy(tokens)


OBJECTIVE = SupervisedFineTuning
