"""From logits to tokens. Sampling is done in C++, on the host; the likeliest token is found where the logits are."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tinsmith.generation.options import Sampling
from tinsmith.native import library

NO_TOKEN = -1  # for a row whose logits are all NaN or minus infinity


def choose(logits: Tensor, counters: Sequence[int], sampling: Sampling) -> list[int]:
    """A token for each row of logits."""
    if sampling.temperature == 0:
        best, tokens = logits.nan_to_num(-torch.inf, torch.inf, -torch.inf).max(dim=1)
        return tokens.masked_fill(best == -torch.inf, NO_TOKEN).tolist()
    options = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed)
    return list(library.ops().sample(logits.cpu().contiguous(), counters, *options))


def first_counters(prompts: Iterable[Sequence[int]]) -> list[int]:
    """Where each prompt's random numbers start: by its tokens, not its place, yet elsewhere for each repeat of it."""
    repeats: Counter[str] = Counter()
    counters = []
    for text in (str(list(prompt)) for prompt in prompts):
        repeats[text] += 1
        counters.append(int.from_bytes(hashlib.blake2b(f"{text}{repeats[text]}".encode(), digest_size=7).digest()))
    return counters


class RepetitionPenalty:
    """Shrinks the logits of the tokens that a row already holds, by transformers' rule. Padding is not among them."""

    def __init__(self, penalty: float, prompts: Sequence[Sequence[int]], logits: Tensor) -> None:
        self._penalty = penalty
        seen = torch.zeros(logits.shape, dtype=torch.bool, device="cpu")
        for row, prompt in zip(seen, prompts, strict=True):
            row[list(prompt)] = True
        self._seen = seen.to(logits.device)

    def add(self, tokens: Sequence[int]) -> None:
        self._seen.scatter_(1, torch.tensor(tokens, device=self._seen.device).unsqueeze(1), True)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return torch.where(logits < 0, logits * self._penalty, logits / self._penalty).where(self._seen, logits)
