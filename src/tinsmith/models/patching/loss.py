"""The loss of a causal language model, without its logits."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils.generic import TransformersKwargs

from tinsmith import ops
from tinsmith.models.adapters.token_rows import TrainedRows
from tinsmith.models.patching import probing
from tinsmith.models.patching.balancing import records_routers
from tinsmith.models.patching.head_maths import (
    IGNORED,
    LOSS_OPTIONS,
    HeadMaths,
    head_name,
    learn_head,
    mean_loss,
    named_arguments,
)
from tinsmith.models.patching.late_logits import ABSENT_LOGITS, LateLogits, can_be_late, with_late_logits
from tinsmith.nn.checkpoint import checkpoint
from tinsmith.nn.embedding_gradient import shared_gradient
from tinsmith.nn.instances import can_bypass, has_overrides, override_methods, runs_its_class_forward
from tinsmith.nn.recomputation import with_module_state

_CHUNK_LOGITS = 1 << 26  # 256 MiB in fp32
_NUMBERS = (int, float, type(None))


def has_language_head(model: Any) -> bool:
    return has_overrides(model, _fused) or (model.can_generate() and head_name(model) is not None)


def fuse_loss(model: Any, *, keep_logits: bool) -> str | None:
    """Returns why not, if the model is left as it was."""
    if not has_overrides(model, _fused) and not runs_its_class_forward(model):
        return probing.REPLACED
    if reason := _obstacle(model, str(head_name(model))):
        return reason
    if (maths := learn_head(model, getattr(model, "_tinsmith_unfused", type(model)))) is None:
        return probing.differs(model)
    override_methods(model, _fused)
    vars(model).update(_tinsmith_keeps_logits=keep_logits, _tinsmith_head=(_numbers_of(model), maths))
    return None


def fused_head(model: Any) -> HeadMaths | None:
    """What the model does around its trunk, if its loss can be fused at this moment."""
    if not has_overrides(model, _fused):
        return None
    numbers, maths = model._tinsmith_head
    if not torch.compiler.is_compiling() and not numbers.items() <= (now := _numbers_of(model)).items():
        maths = learn_head(model, model._tinsmith_unfused)
        vars(model)["_tinsmith_head"] = ({key: now[key] for key in numbers.keys() & now.keys()}, maths)
    return None if maths is None or _obstacle(model, maths.head) else maths


def run_trunk(model: Any, maths: HeadMaths, inputs: dict[str, Any]) -> tuple[Any, Tensor | None]:
    """The trunk's output, and the `weight` for `head_loss`: a tied head must share the embedding's gradient."""
    embedding, head = model.get_input_embeddings(), model._modules[maths.head]
    trunk, inputs = model.get_submodule(maths.trunk), dict(maths.defaults, return_dict=True, **inputs)
    if type(head) is nn.Linear and getattr(embedding, "weight", None) is head.weight:
        with shared_gradient(embedding) as tied:
            return trunk(**inputs), tied.weight
    with _called_as(embedding, rows.embed) if (rows := TrainedRows.of(embedding)) else contextlib.nullcontext():
        return trunk(**inputs), None


@contextlib.contextmanager
def _called_as(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    """The trunk must make the call itself, since it may need the tokens for more, as Gemma 4's does."""
    is_ours = vars(module).setdefault("forward", forward) is forward
    try:
        yield
    finally:
        if is_ours:
            del vars(module)["forward"]


def head_loss(
    model: Any,
    maths: HeadMaths,
    hidden: Tensor,
    targets: Tensor,
    ignore_index: int = IGNORED,
    weight: Tensor | None = None,
    reduction: str = "sum",
) -> Tensor:
    """The cross-entropy of hidden states against the token that follows each. `weight` replaces a linear head's."""
    head, targets = _active_head(model._modules[maths.head]), targets.to(hidden.device)
    if type(head) is nn.Linear:
        options: dict[str, Any] = {"softcap": maths.cap, "logit_scale": maths.scale, "reduction": reduction}
        hidden, weight = _as_input_of(head, hidden), head.weight if weight is None else weight
        return ops.linear_cross_entropy(hidden, weight, targets, bias=head.bias, ignore_index=ignore_index, **options)
    rows = TrainedRows.of(head)
    if rows and type(rows.base) is nn.Linear and (maths.scale == 1 or rows.base.bias is None):
        losses = rows.losses(hidden if maths.scale == 1 else hidden * maths.scale, targets, ignore_index, maths.cap)
    else:
        losses = _through_module(head, maths, hidden, targets, ignore_index, model.config.get_text_config().vocab_size)
    return losses.sum() if reduction == "sum" else losses


def _numbers_of(model: Any) -> dict[tuple[int, str], float | None]:
    """A cap or a coefficient may be changed after the patch. The head is then probed again."""
    owners = enumerate(map(vars, (model, model.config, model.config.get_text_config())))
    settings = (((index, name), value) for index, owner in owners for name, value in owner.items())
    return {key: value for key, value in settings if type(value) in _NUMBERS or key[1] == "output_router_logits"}


def _obstacle(model: Any, name: str) -> str | None:
    """Asked again in every call, since the head may get an adapter or a hook at any time."""
    if model.loss_function is not ForCausalLMLoss:
        return "it has a loss function of its own"
    head = model._modules[name]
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


def _as_input_of(head: nn.Module, hidden: Tensor) -> Tensor:
    """Some models keep their residual stream in fp32, and some their head."""
    if type(head) is not nn.Linear or hidden.dtype == head.weight.dtype:
        return hidden
    return (
        hidden if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type) else hidden.to(head.weight.dtype)
    )


def _through_module(
    head: nn.Module, maths: HeadMaths, hidden: Tensor, targets: Tensor, ignore_index: int, vocab_size: int
) -> Tensor:
    """For a head with an adapter or quantized weights: it takes a chunk of tokens at a time, under a checkpoint."""
    # The chunks' gradients add up in these fp32 copies, and are rounded once.
    narrow = {name: each for name, each in head.named_parameters() if each.requires_grad and each.element_size() < 4}
    wide = {name: each.float() for name, each in narrow.items()} if torch.is_grad_enabled() else {}

    def chunk_loss(states: Tensor, labels: Tensor) -> Tensor:
        weights = {name: each.to(narrow[name].dtype) for name, each in wide.items()}
        logits = maths.finish(torch.func.functional_call(head, weights, (states,)).float())
        return functional.cross_entropy(logits[0], labels, ignore_index=ignore_index, reduction="none")

    size = max(1, _CHUNK_LOGITS // vocab_size)
    chunks = zip(hidden.reshape(1, -1, hidden.shape[-1]).split(size, 1), targets.flatten().split(size), strict=True)
    loss_of = with_module_state(head, chunk_loss)
    return torch.cat([checkpoint(loss_of, states, labels.long()) for states, labels in chunks])


def _fields(model: Any, maths: HeadMaths, outputs: Any, labels: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Those of the model's output, but for the logits."""
    hidden = outputs.last_hidden_state

    def summed(targets: Tensor, ignore_index: int) -> Tensor:
        return head_loss(model, maths, hidden, targets.reshape(hidden.shape[:-1]), ignore_index)

    fields = {name: getattr(outputs, source, None) for name, source in maths.fields}
    fields["loss"] = loss = mean_loss(summed, labels, options)
    if maths.balancing and maths.balancing.top_k and (routed := getattr(outputs, "router_logits", None)):
        fields["aux_loss"] = term = maths.balancing.loss(routed, options.get("attention_mask"))
        fields["loss"] = loss + maths.balancing.coefficient * term.to(loss.device)
    return fields


def _fused(base: Any) -> dict[str, Any]:
    signature, named = inspect.signature(base.forward), named_arguments(base)[1:]
    # A probe cannot try the keywords that a user's own class may take out of `**kwargs`.
    is_transformers = inspect.unwrap(base.forward).__module__.startswith("transformers.")
    usual = frozenset(
        ("input_ids", "attention_mask", "inputs_embeds", "use_cache", *TransformersKwargs.__annotations__)
    )

    def was_probed(maths: HeadMaths, name: str) -> bool:
        if name in LOSS_OPTIONS:
            return name in maths.loss_options
        return name in maths.passed if name in named else is_transformers or name in usual

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(named, args, strict=False), **kwargs)
        options = {name: value for name, value in given.items() if value is not None}
        labels, kept = options.pop("labels", None), options.pop("logits_to_keep", 0)
        as_dict = options.pop("return_dict", self.config.return_dict)
        maths = None if labels is None or not isinstance(kept, int) or kept != 0 else fused_head(self)
        if (
            maths is None
            or not all(was_probed(maths, name) for name in options)
            or (maths.balancing is None and records_routers(self, options))
        ):
            return base.forward(self, *args, **kwargs)
        passed = {name: value for name, value in options.items() if maths.passes_others or name in maths.passed}
        outputs = self.get_submodule(maths.trunk)(**dict(maths.defaults) | passed, return_dict=True)
        fields, head = _fields(self, maths, outputs, labels, options), self._modules[maths.head]
        hidden = _as_input_of(head, outputs.last_hidden_state)
        if self._tinsmith_keeps_logits or not (self.training and torch.is_grad_enabled() and as_dict):
            output = maths.output_class(logits=maths.finish(head(hidden)), **fields)
            return output if as_dict else output.to_tuple()
        if not can_be_late(head):
            return maths.output_class(logits=ABSENT_LOGITS, **fields)
        return with_late_logits(maths.output_class)(logits=LateLogits(head, hidden, maths.finish), **fields)

    # Trainer and `generate` read the signature. With functools.wraps, accelerate would unwrap this method away.
    vars(forward)["__signature__"], forward.__doc__ = signature, base.forward.__doc__
    return {"forward": forward, "_tinsmith_unfused": base}
