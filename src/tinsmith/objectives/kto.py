"""Kahneman-Tversky optimization: a good answer should gain more than mismatched ones do, and a bad one less."""

import torch
from torch import Tensor

from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.objectives import Preference, Verdicts


class KahnemanTversky(Preference):
    takes_pairs = False

    def judge(self, scorer: Scorer, tokens: Tokens, verdicts: Verdicts) -> tuple[Tensor, Tensor]:
        gains = scorer.sample_log_probs(tokens)[:-1] - verdicts.reference[:, 0] - verdicts.divergence
        margins = self.beta * torch.where(verdicts.is_good, gains, -gains)
        return torch.sigmoid(-margins).sum(), margins


OBJECTIVE = KahnemanTversky
