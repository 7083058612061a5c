"""From logits to tokens: the repetition penalty, and then the likeliest token or a sample."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tinsmith.generation.options import Sampling
from tinsmith.native import library

NO_TOKEN = -1  # for a row whose logits are all NaN or minus infinity


class Chooser:
    """Its `state` holds each row's last token and, for a penalty, all that the row has. Padding is not among them.

    The likeliest token is found on the device, so the next step need not wait for the host. Samples are drawn on the
    host, by the one sampler that gives the same answer on every device.
    """

    def __init__(self, sampling: Sampling, penalty: float) -> None:
        self._sampling, self._penalty = sampling, penalty
        self.is_greedy = sampling.temperature == 0
        self.state: list[Tensor] = []

    @property
    def tokens(self) -> Tensor:
        """[rows, 1]"""
        return self.state[0]

    def start(self, rows: Sequence[Sequence[int]], logits: Tensor) -> None:
        """The state stays in the same tensors while the batch has the same size."""
        fresh = [torch.tensor([row[-1:] for row in rows], device="cpu")]
        if self._penalty != 1:
            fresh.append(torch.zeros(logits.shape, dtype=torch.bool, device="cpu"))
            for seen, row in zip(fresh[1], rows, strict=True):
                seen[list(row)] = True
        if [each.shape for each in fresh] == [each.shape for each in self.state]:
            self.state = [each.copy_(values) for each, values in zip(self.state, fresh, strict=True)]
        else:
            self.state = [each.to(logits.device) for each in fresh]

    def on_device(self, logits: Tensor) -> Tensor:
        """What `on_host` takes. It reads no value, so a step can include it."""
        if self._penalty != 1:  # by transformers' rule
            seen, logits = self.state[1], logits.float()
            seen.scatter_(1, self.tokens, torch.ones_like(self.tokens, dtype=torch.bool))
            logits = torch.where(logits.signbit(), logits * self._penalty, logits / self._penalty).where(seen, logits)
        if not self.is_greedy:
            return logits
        best, tokens = logits.nan_to_num(-torch.inf, torch.inf, -torch.inf).max(dim=1, keepdim=True)
        self.tokens.copy_(tokens)
        return torch.add(tokens, best.isneginf(), alpha=NO_TOKEN)[:, 0]  # among equals, `max` gives token 0

    def on_host(self, output: Tensor, counters: Sequence[int]) -> list[int]:
        """A token for each row. A `counter` picks the row's random numbers."""
        if self.is_greedy:
            return output.tolist()
        options = (self._sampling.temperature, self._sampling.top_k, self._sampling.top_p, self._sampling.seed)
        tokens = list(library.ops().sample(output.cpu().contiguous(), counters, *options))
        self.tokens.copy_(torch.tensor([[max(token, 0)] for token in tokens], device="cpu"))
        return tokens


def choose(logits: Tensor, counters: Sequence[int], sampling: Sampling) -> list[int]:
    """A token for each row, with no penalty."""
    chooser = Chooser(sampling, 1.0)
    chooser.start([[0]] * len(logits), logits)
    return chooser.on_host(chooser.on_device(logits), counters)


def first_counters(prompts: Iterable[Sequence[int]]) -> list[int]:
    """Where each prompt's random numbers start: by its tokens, not its place, yet elsewhere for each repeat of it."""
    repeats: Counter[str] = Counter()
    counters = []
    for text in (str(list(prompt)) for prompt in prompts):
        repeats[text] += 1
        counters.append(int.from_bytes(hashlib.blake2b(f"{text}{repeats[text]}".encode(), digest_size=7).digest()))
    return counters
