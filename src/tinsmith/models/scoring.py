"""How likely a causal language model finds a batch's targets, with as few logits in memory as the model allows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from tinsmith.errors import Phrase, UsageError
from tinsmith.models.patching.attention import IMPLEMENTATION
from tinsmith.models.patching.balancing import records_routers
from tinsmith.models.patching.head_maths import IGNORED, HeadMaths
from tinsmith.models.patching.loss import fused_head, head_loss, run_trunk
from tinsmith.models.patching.packing import (
    SharedPrompts,
    keeps_samples_apart,
    looks_ahead,
    packed_inputs,
    shares_prompts,
)
from tinsmith.models.sight.inputs import Seen, showing

_PROBE_SHAPE = (2, 4)
_PROBE_INDICES = (6, 1, 3)
# Of the largest logit: well above bf16's rounding, and far below what logits from a wrong position differ by.
_PROBE_TOLERANCE = 0.03

_Logits = Callable[[dict[str, Any], Tensor], tuple[Tensor, Any]]


class Tokens(NamedTuple):
    """A batch on the model's device. In a conversation most inputs have no target, so targets are listed apart."""

    input_ids: Tensor  # [rows, length], padded on the right
    position_ids: Tensor | None  # [rows, length], only if rows are packed: they restart at each sample
    indices: Tensor  # [targets]: the input that predicts each target, in the flattened rows
    labels: Tensor  # [targets], padded with IGNORED
    # The rest is only for preference data.
    owners: Tensor | None = None  # [targets]: each one's sample; `samples` for a prompt's, and -1 for padding
    samples: int = 0
    shared: SharedPrompts | None = None
    pictures: Seen | None = None  # of any kind of data

    def owned(self) -> Tensor:
        """[samples + 1, targets]: which targets are each sample's, and last which are a prompt's."""
        assert self.owners is not None
        return self.owners == torch.arange(self.samples + 1, device=self.owners.device)[:, None]


class Scorer:
    """For a model that `tinsmith.patch` has been over."""

    def __init__(self, model: PreTrainedModel, *, has_pictures: bool = False) -> None:
        self._model = model
        # A model's own balancing loss needs a padding mask, and given one, transformers looks for no samples.
        is_masked = records_routers(model, {}) and self._fused_head(balances=True) is None
        # Only our masks keep the pictures of packed samples in their places.
        is_masked |= has_pictures and model.config.get_text_config()._attn_implementation != IMPLEMENTATION
        self._has_pictures = has_pictures
        self.packs = not is_masked and keeps_samples_apart(model)  # whether samples may share a row

    def cross_entropy(self, tokens: Tokens) -> Tensor:
        """The sum over the targets. The fused loss makes its gradients at once, so this is the faster call.

        In training mode, a mixture whose configuration has `output_router_logits` adds its balancing loss for the
        batch, times `router_aux_loss_coef`, once for each target. So a step has the mean of its batches' terms.
        """
        return self._losses(tokens, "sum", balances=self._model.training and records_routers(self._model, {}))

    def log_probs(self, tokens: Tokens) -> Tensor:
        """The log-probability of each target, as fp32 [targets]. That of padding is 0."""
        return -self._losses(tokens, "none", balances=False)

    def sample_log_probs(self, tokens: Tokens) -> Tensor:
        """Their sum for each sample, and last for all prompts, as [samples + 1]. Its order of adding is fixed."""
        return torch.where(tokens.owned(), self.log_probs(tokens), 0).sum(1)

    @functools.cached_property
    def shares_prompts(self) -> bool:
        """Whether the two samples of a pair may have their prompt in common."""
        return self.packs and not self._has_pictures and shares_prompts(self._model)

    @functools.cached_property
    def _sees_targets(self) -> bool:
        return not self.packs and looks_ahead(self._model)

    def _fused_head(self, *, balances: bool) -> HeadMaths | None:
        maths = fused_head(self._model)
        return None if maths is None or (balances and maths.balancing is None) else maths

    def _losses(self, tokens: Tokens, reduction: str, *, balances: bool) -> Tensor:
        model = self._model
        if self._sees_targets:
            cause = f"in {type(model).__name__}, as it is configured, a token sees the later ones that it is to predict"
            raise UsageError(cause, Phrase("give {model} a causal language model, such as Llama, Qwen or GPT-2"))
        inputs: dict[str, Any] = {"input_ids": tokens.input_ids, "use_cache": False}
        inputs |= packed_inputs(tokens.position_ids) | (tokens.shared.keywords() if tokens.shared else {})
        if records_routers(model, {}):
            inputs["output_router_logits"] = balances
        maths = self._fused_head(balances=balances)
        forward = self._logits_at if maths is None and self.skips_positions else self._all_logits
        with showing(model, tokens.pictures) as keywords:  # only now, since the probes run the model too
            return self._losses_of(tokens, inputs | keywords, maths or forward, reduction, balances=balances)

    def _losses_of(
        self, tokens: Tokens, inputs: dict[str, Any], head: HeadMaths | _Logits, reduction: str, *, balances: bool
    ) -> Tensor:
        model, term = self._model, None
        if isinstance(head, HeadMaths):
            maths = head
            outputs, weight = run_trunk(model, maths, inputs)
            hidden = outputs.last_hidden_state.flatten(0, 1).index_select(0, tokens.indices)
            losses = head_loss(model, maths, hidden, tokens.labels, weight=weight, reduction=reduction)
            if balances and (balancing := maths.balancing) and balancing.top_k and outputs.get("router_logits"):
                term = balancing.coefficient * balancing.loss(outputs.router_logits, _is_token(tokens))
        else:
            inputs |= {"attention_mask": _is_token(tokens).long()} if balances else {}
            logits, outputs = head(inputs, tokens.indices)
            losses = functional.cross_entropy(logits.float(), tokens.labels, ignore_index=IGNORED, reduction=reduction)
            if balances and outputs.get("aux_loss") is not None:
                term = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0) * outputs.aux_loss
        return losses if term is None else losses + term * (tokens.labels != IGNORED).sum()

    def _all_logits(self, inputs: dict[str, Any], indices: Tensor) -> tuple[Tensor, Any]:
        outputs = self._model(**inputs)
        return outputs.logits.flatten(0, 1).index_select(0, indices), outputs

    def _logits_at(self, inputs: dict[str, Any], indices: Tensor) -> tuple[Tensor, Any]:
        """The head sees only the chosen hidden states. What the model does after it, such as a cap, is still done."""

        def select(_head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return (arguments[0].flatten(0, 1).index_select(0, indices).unsqueeze(0), *arguments[1:])

        with self._model.get_output_embeddings().register_forward_pre_hook(select):
            outputs = self._model(**inputs)
        return outputs.logits.flatten(0, 1), outputs

    @functools.cached_property
    def skips_positions(self) -> bool:
        """Whether a probe shows that `_logits_at` gives this model's own logits."""
        model, was_training = self._model, self._model.training
        if model.get_output_embeddings() is None:
            return False
        input_ids = torch.arange(_PROBE_SHAPE[0] * _PROBE_SHAPE[1], device=model.device).view(_PROBE_SHAPE)
        inputs, indices = (
            {"input_ids": input_ids, "use_cache": False},
            torch.tensor(_PROBE_INDICES, device=model.device),
        )
        model.eval()
        try:
            with torch.no_grad():
                expected = self._all_logits(inputs, indices)[0].float()
                found = self._logits_at(inputs, indices)[0].float()
        except (IndexError, RuntimeError):  # the model relies on the shape of its logits
            return False
        finally:
            model.train(was_training)
        limit = _PROBE_TOLERANCE * expected.abs().max()
        return found.shape == expected.shape and bool((found - expected).abs().max() <= limit)


def _is_token(tokens: Tokens) -> Tensor:
    """[rows, length], False for padding. A sample ends with a target, so padding is what follows a row's last one."""
    rows, length = tokens.input_ids.shape
    device = tokens.indices.device
    is_in_row = tokens.indices // length == torch.arange(rows, device=device)[:, None]
    ends = ((tokens.indices % length + 1) * (is_in_row & (tokens.labels != IGNORED))).amax(1, keepdim=True)
    return torch.arange(length, device=device) < ends
