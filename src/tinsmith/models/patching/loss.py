"""The loss of a causal language model, without its logits."""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss

from tinsmith import ops
from tinsmith.models.adapters.token_rows import TrainedRows
from tinsmith.models.families import REFERENCES
from tinsmith.models.patching.late_logits import ABSENT_LOGITS, LateLogits, can_be_late, with_late_logits
from tinsmith.models.patching.recognition import runs_like, unknown
from tinsmith.nn.checkpoint import checkpoint
from tinsmith.nn.instances import can_bypass, has_overrides, override_methods
from tinsmith.nn.recomputation import with_module_state
from tinsmith.nn.tied_embedding import embed_tied

IGNORED = -100
_CAP = "final_logit_softcapping"
_CHUNK_LOGITS = 1 << 26  # 256 MiB in fp32


def has_language_head(model: Any) -> bool:
    return has_overrides(model, _fused) or ("lm_head" in model._modules and model.can_generate())


def fuse_loss(model: Any, *, keep_logits: bool) -> str | None:
    """Returns why not, if the model is left as it was."""
    is_known = any(runs_like(model, head, [family]) for family in REFERENCES for head in family.heads)
    if not is_known and not has_overrides(model, _fused):
        return unknown(model)
    if reason := _obstacle(model):
        return reason
    override_methods(model, _fused)
    model._tinsmith_keeps_logits = keep_logits
    return None


def has_fused_loss(model: nn.Module) -> bool:
    """Whether `loss_at` works on this model now."""
    return has_overrides(model, _fused) and _obstacle(model) is None


def loss_at(
    model: Any, tokens: Tensor, positions: Tensor | None, indices: Tensor, targets: Tensor, reduction: str = "sum"
) -> Tensor:
    """The cross-entropy of a model with `has_fused_loss`, whose head sees only these indices of the flattened rows.

    `tokens` and `positions` are [rows, length], `indices` and `targets` [count], and `reduction` is "sum" or "none".
    """
    embedding, weight = model.get_input_embeddings(), None
    if type(model.lm_head) is nn.Linear and getattr(embedding, "weight", None) is model.lm_head.weight:
        embedded, weight = embed_tied(embedding, model.lm_head.weight, tokens)
        inputs = {"inputs_embeds": embedded}
    elif rows := TrainedRows.of(embedding):
        inputs = {"inputs_embeds": rows.embed(tokens)}
    else:
        inputs = {"input_ids": tokens}
    hidden = model.base_model(**inputs, position_ids=positions, use_cache=False).last_hidden_state
    return head_loss(model, hidden.flatten(0, 1).index_select(0, indices), targets, weight=weight, reduction=reduction)


def head_loss(
    model: Any,
    hidden: Tensor,
    targets: Tensor,
    ignore_index: int = IGNORED,
    weight: Tensor | None = None,
    reduction: str = "sum",
) -> Tensor:
    """The cross-entropy of hidden states against the token that follows each. `weight` replaces a linear head's."""
    head, cap = _active_head(model.lm_head), model._tinsmith_logit_cap()
    targets = targets.to(hidden.device)
    if type(head) is nn.Linear:
        weight = head.weight if weight is None else weight
        return ops.linear_cross_entropy(
            hidden, weight, targets, bias=head.bias, ignore_index=ignore_index, reduction=reduction, softcap=cap
        )
    if (rows := TrainedRows.of(head)) and type(rows.base) is nn.Linear:
        losses = rows.losses(hidden, targets, ignore_index, cap)
    else:
        losses = _through_module(head, hidden, targets, ignore_index, cap, model.config.get_text_config().vocab_size)
    return losses.sum() if reduction == "sum" else losses


def _obstacle(model: Any) -> str | None:
    """Asked again in every call, since the head may get an adapter or a hook at any time."""
    if model.loss_function is not ForCausalLMLoss:
        return "it has a loss function of its own"
    head = model.lm_head
    if not can_bypass(head) or not can_bypass(_active_head(head)):
        return "its output head has a hook, which must see the logits"
    if not isinstance(head, nn.Linear) and not type(head).__module__.startswith("peft."):
        return f"its output head is a {type(head).__name__}, neither a linear layer nor one of peft's"
    return None


def _active_head(head: Any) -> Any:
    """The copy that peft trains in place of a head that is among its `modules_to_save`."""
    if type(head).__name__ == "ModulesToSaveWrapper" and not head.disable_adapters:
        names = head.active_adapters
        if len(names) == 1 and names[0] in head.modules_to_save:
            return head.modules_to_save[names[0]]
    return head


def _through_module(
    head: nn.Module, hidden: Tensor, targets: Tensor, ignore_index: int, cap: float | None, vocab_size: int
) -> Tensor:
    """For a head with an adapter or quantized weights: it takes a chunk of tokens at a time, under a checkpoint."""
    # The chunks' gradients add up in these fp32 copies, and are rounded once.
    narrow = {name: each for name, each in head.named_parameters() if each.requires_grad and each.element_size() < 4}
    wide = {name: each.float() for name, each in narrow.items()} if torch.is_grad_enabled() else {}

    def chunk_loss(states: Tensor, labels: Tensor) -> Tensor:
        weights = {name: each.to(narrow[name].dtype) for name, each in wide.items()}
        logits = _capped(torch.func.functional_call(head, weights, (states,)).float(), cap)
        return functional.cross_entropy(logits[0], labels, ignore_index=ignore_index, reduction="none")

    size = max(1, _CHUNK_LOGITS // vocab_size)
    chunks = zip(hidden.reshape(1, -1, hidden.shape[-1]).split(size, 1), targets.flatten().split(size), strict=True)
    loss_of = with_module_state(head, chunk_loss)
    return torch.cat([checkpoint(loss_of, states, labels.long()) for states, labels in chunks])


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _mean_loss(model: Any, hidden: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
    ignore_index = options.get("ignore_index", IGNORED)
    targets = options.get("shift_labels")
    if targets is None:
        targets = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    total = head_loss(model, hidden, targets.reshape(hidden.shape[:-1]), ignore_index)
    # Trainer counts the targets of all the batches whose gradients it adds up.
    count = options.get("num_items_in_batch")
    if count is None:
        count = (targets != ignore_index).sum()
    if isinstance(count, Tensor):
        count = count.to(total.device, total.dtype)
        return total / count.masked_fill(count == 0, 1)
    return total / (count or 1)


def _fused(base: Any) -> dict[str, Any]:
    signature = inspect.signature(base.forward)
    positional = list(signature.parameters)[1:]
    source = inspect.unwrap(base.forward)
    names = source.__code__.co_names
    trunk, caps = "transformer" if "transformer" in names else "model", _CAP in names
    output_class = next(source.__globals__[name] for name in names if "CausalLMOutput" in name)
    late_class = with_late_logits(output_class)
    passed_on = [field.name for field in dataclasses.fields(output_class) if field.name not in ("loss", "logits")]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(positional, args, strict=False), **kwargs)
        labels, kept = options.pop("labels", None), options.pop("logits_to_keep", 0)
        if labels is None or not isinstance(kept, int) or kept != 0 or _obstacle(self) is not None:
            return base.forward(self, *args, **kwargs)
        as_dict = options.pop("return_dict", None)
        as_dict = self.config.return_dict if as_dict is None else as_dict
        outputs = getattr(self, trunk)(**options, return_dict=True)
        hidden = outputs.last_hidden_state
        fields = {"loss": _mean_loss(self, hidden, labels, options)} | {name: outputs.get(name) for name in passed_on}
        if self._tinsmith_keeps_logits or not (self.training and torch.is_grad_enabled() and as_dict):
            output = output_class(logits=_capped(self.lm_head(hidden), logit_cap(self)), **fields)
            return output if as_dict else output.to_tuple()
        if not can_be_late(self.lm_head):
            return output_class(logits=ABSENT_LOGITS, **fields)
        logits = LateLogits(self.lm_head, hidden, functools.partial(_capped, cap=logit_cap(self)))
        return late_class(logits=logits, **fields)

    def logit_cap(self: Any) -> float | None:
        return getattr(self.config, _CAP) if caps else None

    # Trainer and `generate` read the signature. With functools.wraps, accelerate would unwrap this method away.
    vars(forward)["__signature__"], forward.__doc__ = signature, base.forward.__doc__
    return {"forward": forward, "_tinsmith_logit_cap": logit_cap, "_tinsmith_keeps_logits": False}
