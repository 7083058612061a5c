"""The load-balancing loss of a mixture of experts, which transformers adds under `output_router_logits`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tinsmith.models.patching import probing
from tinsmith.models.patching.stand_ins import Noise

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_PROBED_LAYERS = 2


@dataclass(frozen=True)
class Balancing:
    """The model's loss has `coefficient` times `loss` in it. Without a `top_k`, the model has no such term."""

    coefficient: float = 0.0
    top_k: int = 0

    def loss(self, router_logits: Sequence[Tensor], is_token: Tensor | None) -> Tensor:
        """The number of experts, times the sum of each one's share of the tokens times its mean probability.

        Args:
            router_logits: For each layer, [tokens, experts]. The means are over the layers too.
            is_token: [tokens] in any shape, zero for padding.
        """
        device = router_logits[0].device
        counted = None if is_token is None else is_token.reshape(-1, 1).to(device, torch.float32)
        sums: Any = 0
        for logits in router_logits:
            shares = logits.to(device).flatten(0, -2).softmax(-1, dtype=torch.float32)
            chosen = torch.zeros_like(shares).scatter(1, shares.detach().topk(self.top_k).indices, 1.0)
            both = torch.stack((chosen, shares))
            sums = sums + (both if counted is None else both * counted).sum(1)
        means: Tensor = sums / (len(router_logits) * (len(shares) if counted is None else counted.sum().clamp(min=1)))
        return (means[0] * means[1]).sum() * means.shape[1]


def records_routers(model: Any, options: dict[str, Any]) -> bool:
    """Whether a call with these arguments returns the routers' logits."""
    asked = options.get("output_router_logits")
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False) if asked is None else asked)


def learn_balancing(model: Any, call: Callable[[Any], Any], mask: Tensor) -> Balancing | None:
    """`call(router_logits)` gives the output of a stand-in whose trunk returns those, for a batch with this `mask`."""
    owners, noise = (model, model.config.get_text_config()), Noise(3)
    experts = next((count for each in owners for name in _EXPERT_COUNTS if (count := getattr(each, name, 0))), 1)
    logits = tuple(noise(mask.numel(), experts, scale=3).requires_grad_() for _ in range(_PROBED_LAYERS))
    plain, output = call(None).loss.detach(), call(logits)
    if output.get("aux_loss") is None:
        return Balancing() if torch.equal(output.loss, plain) else None
    top_k = next(count for each in owners if (count := getattr(each, "num_experts_per_tok", 0)))
    ours = Balancing(1.0, top_k).loss(logits, mask)
    own, unit = (torch.cat(torch.autograd.grad(each, logits)).double() for each in (output.loss, ours))
    # With every expert chosen the term is a constant, and only the value tells the coefficient.
    ratio = (own * unit).sum() / unit.square().sum() if top_k < experts else (output.loss - plain) / ours
    coefficient = float(f"{float(ratio):.6g}")
    agree = probing.close(ours, output.aux_loss) and probing.close(plain + coefficient * ours, output.loss)
    return (
        Balancing(coefficient, top_k)
        if agree and (top_k == experts or probing.close(coefficient * unit, own))
        else None
    )
