"""Odds ratio preference optimization: cross-entropy on the chosen sample, and a penalty for the rejected one's odds."""

import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.objectives import Preference, Verdicts

_SUREST = -1e-7  # the odds of a certain answer would be infinite


class OddsRatioPreference(Preference):
    has_reference = False
    scores_prompts = True

    def judge(self, scorer: Scorer, tokens: Tokens, verdicts: Verdicts) -> tuple[Tensor, Tensor]:
        sums = scorer.sample_log_probs(tokens)
        answers, prompts = sums[:-1].view(-1, 2), sums[-1]
        means = (answers / tokens.owned().sum(1)[:-1].view(-1, 2)).clamp(max=_SUREST)
        log_odds = means - torch.log(-torch.expm1(means))
        cross_entropy = -(prompts + answers[:, 0].sum()) / verdicts.chosen_targets
        penalty = -functional.logsigmoid(log_odds[:, 0] - log_odds[:, 1]).sum()
        return cross_entropy + self.beta * penalty, self.beta * (means[:, 0] - means[:, 1])


OBJECTIVE = OddsRatioPreference
