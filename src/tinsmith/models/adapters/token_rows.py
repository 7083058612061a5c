"""Single rows of the embedding and of the output head, which train beside an adapter.

A base model often has tokens for a chat template that it never saw in training. Their rows are all but equal, so no
adapter can teach the model to write one of them and not another, and its answers never stop. peft's trainable tokens
hold such rows. Its layers copy the whole matrix in each call, which `TrainedRows` does without.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tinsmith import ops

_CHUNK_ROWS = 4096
# A row is untrained if another lies nearer to it than this share of a usual row's length. In SmolLM2-135M
# that is 0.02 for ChatML's tokens, 0.12 once it has been tuned on them, and above 0.25 for nearly all others.
_NEAR_SHARE = 0.1
_NEVER = -1e4  # a logit with no chance


@torch.no_grad()
def untrained_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` whose row of the head, or of the embedding, has a twin or is all but zero."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    if not tokens or not all(isinstance(layer, nn.Embedding) or type(layer) is nn.Linear for layer in layers):
        return []
    found: set[int] = set()
    for weight in {layer.weight for layer in layers}:
        rows = weight[torch.tensor(tokens, device=weight.device)].float()
        lengths, nearest = [], []
        for numbers in torch.arange(len(weight), device=weight.device).split(_CHUNK_ROWS):
            chunk = weight[numbers]  # unlike a slice, this leaves a table on disk
            squares = chunk.float().square().sum(1)
            distances = rows.square().sum(1, keepdim=True) + squares - 2 * rows @ chunk.float().T
            lengths.append(squares.cpu())
            nearest.append(distances.topk(min(2, len(chunk)), largest=False).values.cpu())
        # The nearest of all is the row itself.
        apart = torch.cat(nearest, 1).sort().values[:, 1].minimum(rows.square().sum(1).cpu())
        is_untrained = apart < _NEAR_SHARE**2 * torch.cat(lengths).median()
        found |= {token for token, untrained in zip(tokens, is_untrained.tolist(), strict=True) if untrained}
    return sorted(found)


def train_rows(model: Any, tokens: list[int]) -> None:
    """Lets the rows of these tokens train, in a model that has an adapter."""
    from peft.utils.other import set_additional_trainable_modules

    ((adapter, config),) = model.peft_config.items()
    names = {layer: name for name, layer in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = embedding.weight is head.weight
    config.trainable_token_indices = tokens if is_tied else {names[embedding]: tokens, names[head]: tokens}
    set_additional_trainable_modules(model, config, {"tie_word_embeddings": is_tied}, adapter)


def row_layers(model: nn.Module) -> dict[str, Any]:
    """peft's layers that hold trained rows, by the name of the layer that each stands for."""
    return {name: each.token_adapter for name, each in model.named_modules() if "token_adapter" in each._modules}


@dataclass(frozen=True)
class TrainedRows:
    base: Any
    tokens: list[int]
    values: Tensor

    @classmethod
    def of(cls, layer: nn.Module) -> "TrainedRows | None":
        """If the layer is one of peft's with one set of rows in force."""
        held: Any = layer._modules.get("token_adapter")
        if held is None or held.disable_adapters or held.merged or len(held.active_adapters) != 1:
            return None
        (name,) = held.active_adapters
        if name not in held.trainable_tokens_delta:
            return None
        return cls(held.base_layer, held.token_indices[name], held.trainable_tokens_delta[name])

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.base(tokens)
        matches = tokens[..., None] == torch.tensor(self.tokens, device=tokens.device)
        own = matches.to(embedded.dtype) @ self.values.to(embedded.dtype)
        scale = getattr(self.base, "embed_scale", 1)
        own = own * (scale.to(own.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where(matches.any(-1, keepdim=True), own, embedded)

    def losses(self, hidden: Tensor, targets: Tensor, ignore_index: int, cap: float | None) -> Tensor:
        """The fused loss over the frozen rows alone, with the few trained ones added to each softmax afterwards."""
        weight, hidden, targets = self.base.weight, hidden.flatten(0, -2), targets.flatten()
        tokens = torch.tensor(self.tokens, device=targets.device)
        bias = weight.new_zeros(len(weight)) if self.base.bias is None else self.base.bias
        matches, counts = targets[:, None] == tokens, targets != ignore_index
        is_own = matches.any(1)
        # Any frozen row can stand in for a target that is not one.
        frozen = targets.masked_fill(is_own | ~counts, min(set(range(len(tokens) + 1)) - set(self.tokens)))
        without = bias.index_fill(0, tokens, _NEVER)
        losses = ops.linear_cross_entropy(hidden, weight, frozen, bias=without, reduction="none", softcap=cap)
        logit = (hidden.float() * weight[frozen]).sum(1) + bias[frozen]
        own = (hidden.float() @ self.values.float().T).float() + bias[tokens]
        if cap is not None:
            logit, own = (torch.tanh(each / cap) * cap for each in (logit, own))
        losses = losses + functional.softplus(own.logsumexp(1) - (losses + logit))
        return torch.where(counts, losses + (logit - (own * matches).sum(1)) * is_own, 0)
