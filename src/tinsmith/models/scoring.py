"""How likely a causal language model finds a batch's targets, with as few logits in memory as the model allows."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from tinsmith.models.patching import keeps_samples_apart
from tinsmith.models.patching.loss import IGNORED, has_fused_loss, loss_at

_PROBE_SHAPE = (2, 4)
_PROBE_INDICES = (6, 1, 3)
# Of the largest logit: well above bf16's rounding, and far below what logits from a wrong position differ by.
_PROBE_TOLERANCE = 0.03


class Tokens(NamedTuple):
    """A batch on the model's device. In a conversation most inputs have no target, so targets are listed apart."""

    input_ids: Tensor  # [rows, length], padded on the right
    position_ids: Tensor | None  # [rows, length], only if rows are packed: they restart at each sample
    indices: Tensor  # [targets]: the input that predicts each target, in the flattened rows
    labels: Tensor  # [targets], padded with IGNORED


class Scorer:
    """For a model that `tinsmith.patch` has been over."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.packs = keeps_samples_apart(model) and has_fused_loss(model)  # whether samples may share a row

    def cross_entropy(self, tokens: Tokens) -> Tensor:
        """The sum over the targets. The fused loss makes its gradients at once, so this is the faster call."""
        return self._losses(tokens, "sum")

    def log_probs(self, tokens: Tokens) -> Tensor:
        """The log-probability of each target, as fp32 [targets]. That of padding is 0."""
        return -self._losses(tokens, "none")

    def _losses(self, tokens: Tokens, reduction: str) -> Tensor:
        if has_fused_loss(self._model):
            return loss_at(self._model, *tokens, reduction)
        logits = (self._logits_at if self.skips_positions else self._all_logits)(tokens.input_ids, tokens.indices)
        return functional.cross_entropy(logits.float(), tokens.labels, ignore_index=IGNORED, reduction=reduction)

    def _all_logits(self, input_ids: Tensor, indices: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=input_ids, use_cache=False).logits
        return logits.flatten(0, 1).index_select(0, indices)

    def _logits_at(self, input_ids: Tensor, indices: Tensor) -> Tensor:
        """The head sees only the chosen hidden states. What the model does after it, such as a cap, is still done."""

        def select(_head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return (arguments[0].flatten(0, 1).index_select(0, indices).unsqueeze(0), *arguments[1:])

        with self._model.get_output_embeddings().register_forward_pre_hook(select):
            logits: Tensor = self._model(input_ids=input_ids, use_cache=False).logits
        return logits.flatten(0, 1)

    @functools.cached_property
    def skips_positions(self) -> bool:
        """Whether a probe shows that `_logits_at` gives this model's own logits."""
        model, was_training = self._model, self._model.training
        if model.get_output_embeddings() is None:
            return False
        input_ids = torch.arange(_PROBE_SHAPE[0] * _PROBE_SHAPE[1], device=model.device).view(_PROBE_SHAPE)
        indices = torch.tensor(_PROBE_INDICES, device=model.device)
        model.eval()
        try:
            with torch.no_grad():
                expected = self._all_logits(input_ids, indices).float()
                found = self._logits_at(input_ids, indices).float()
        except (IndexError, RuntimeError):  # the model relies on the shape of its logits
            return False
        finally:
            model.train(was_training)
        limit = _PROBE_TOLERANCE * expected.abs().max()
        return found.shape == expected.shape and bool((found - expected).abs().max() <= limit)
