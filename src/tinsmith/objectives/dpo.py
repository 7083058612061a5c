"""Direct preference optimization: against the reference, the chosen answer should gain more than the rejected."""

from torch import Tensor
from torch.nn import functional

from tinsmith.models.scoring import Scorer, Tokens
from tinsmith.objectives import Preference, Verdicts


class DirectPreference(Preference):
    def judge(self, scorer: Scorer, tokens: Tokens, verdicts: Verdicts) -> tuple[Tensor, Tensor]:
        gains = scorer.sample_log_probs(tokens)[:-1].view(-1, 2) - verdicts.reference
        margins = self.beta * (gains[:, 0] - gains[:, 1])
        return -functional.logsigmoid(margins).sum(), margins


OBJECTIVE = DirectPreference
