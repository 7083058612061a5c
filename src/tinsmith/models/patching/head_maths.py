"""Learns by probes what a causal language model does around its trunk, so that the fused loss can do the same.

The model's own `forward` runs on a stand-in whose trunk only notes its arguments, and returns made-up hidden states.
"""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from tinsmith.models.patching import probing
from tinsmith.models.patching.balancing import Balancing, learn_balancing
from tinsmith.models.patching.stand_ins import Noise, functions_in, signature, stand_in, unwrapped

IGNORED = -100
LOSS_OPTIONS = ("num_items_in_batch", "shift_labels", "ignore_index")
_OWN_ARGUMENTS = ("self", "labels", "logits_to_keep", "return_dict")
_WIDTH = 8
_LABELS = ((1, 0, 2), (3, IGNORED, 1))
_MASK = ((1, 1, 0), (1, 1, 1))
_LARGEST_CAP = 1e6


@dataclass(frozen=True)
class HeadMaths:
    """The logits are `cap * tanh(scale * head(hidden) / cap)`, and the loss is the usual cross-entropy."""

    trunk: str  # the names of the two modules
    head: str
    scale: float = 1.0
    cap: float | None = None
    widens: bool = False  # the logits are returned in fp32
    output_class: Any = None
    fields: tuple[tuple[str, str], ...] = ()  # of the output, each with the field of the trunk's that it holds
    passed: frozenset[str] = frozenset()  # named arguments that reach the trunk as they are
    passes_others: bool = False  # and whether the unnamed ones do
    defaults: tuple[tuple[str, Any], ...] = ()  # what the trunk is given unasked
    loss_options: frozenset[str] = frozenset()  # those of LOSS_OPTIONS that it obeys
    balancing: Balancing | None = None  # None if it does something unknown with its routers' logits

    def finish(self, logits: Tensor) -> Tensor:
        """The model's logits, from the head's output."""
        logits = logits.float() if self.widens else logits
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def mean_loss(summed: Callable[[Tensor, int], Tensor], labels: Tensor, options: dict[str, Any]) -> Tensor:
    """transformers' loss, given `summed(targets, ignore_index)`. Without any target it is 0."""
    ignore_index = options.get("ignore_index", IGNORED)
    targets = options.get("shift_labels")
    if targets is None:
        targets = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    total = summed(targets, ignore_index)
    # Trainer counts the targets of all the batches whose gradients it adds up.
    count = options.get("num_items_in_batch")
    if count is None:
        count = (targets != ignore_index).sum()
    if isinstance(count, Tensor):
        count = count.to(total.device, total.dtype)
        return total / count.masked_fill(count == 0, 1)
    return total / (count or 1)


def head_name(model: Any) -> str | None:
    """That of the output head, if it is a child of the model."""
    head = model._modules.get("lm_head") or probing.attempt(model.get_output_embeddings)
    return next((name for name, child in model.named_children() if child is head), None)


def learn_head(model: Any, kind: type) -> HeadMaths | None:
    """None unless the `forward` of `kind`, the model's class before it was fused, is as `HeadMaths` says."""
    head = head_name(model)
    trunks = [name for name, each in model.named_modules() if name and isinstance(each, PreTrainedModel)]
    for trunk in trunks if head else ():
        maths = HeadMaths(trunk, str(head))
        if found := probing.remembered(_key(model, kind, maths), lambda: _Probe(model, kind, maths).run()):  # noqa: B023
            return found
    return None


def _key(model: Any, kind: type, maths: HeadMaths) -> Hashable:
    loss = model.loss_function
    around = [model, model.get_submodule(maths.trunk), *model.children()]
    code = functions_in({"loss": loss}, getattr(loss, "__globals__", {}))
    return kind, maths, code, tuple(signature(each, deep=False) for each in around)


class _Named(str):
    """An argument, or a field of the trunk's output, that shows where it ends up. Nothing can compute with it."""

    __slots__ = ()


class _TrunkOutput:
    def __init__(self, hidden: Tensor, router_logits: Any) -> None:
        self.last_hidden_state, self.router_logits = hidden, router_logits

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> Any:
        return _Named(name)


class _TrunkReachedError(Exception):
    """Ends a call of which only the trunk's arguments are wanted."""


class _Probe:
    def __init__(self, model: Any, kind: type, maths: HeadMaths) -> None:
        self._maths, self._noise = maths, Noise(1)
        trunk, head = model.get_submodule(maths.trunk), unwrapped(model.get_submodule(maths.head))
        self._trunk_signature = inspect.signature(type(trunk).forward)
        self._head = nn.Linear(_WIDTH, head.out_features, bias=False)
        self._bias = None if head.bias is None else nn.Parameter(self._noise(head.out_features))

        def in_place_of(module: nn.Module) -> nn.Module | None:
            if module is trunk:
                made: nn.Module = stand_in(trunk, replace=lambda _: nn.Module())
                vars(made)["forward"] = self._trunk
                return made
            if unwrapped(module) is head:
                return self._head
            is_kept = any(each is trunk for each in module.modules()) or not any(True for _ in module.parameters())
            return None if is_kept else nn.Module()

        self._copy = stand_in(model, replace=in_place_of)
        self._copy.__class__ = kind
        self._labels, self._mask = torch.tensor(_LABELS), torch.tensor(_MASK)
        self._output: _TrunkOutput | None = None
        self._given: dict[str, Any] = {}

    def run(self) -> HeadMaths | None:
        maths = self._with_arguments(self._with_logits(self._maths))
        self._head.bias = self._bias  # type: ignore[assignment]
        if not all(self._agrees(maths, scale, trains) for scale, trains in ((1, False), (30, True), (1e3, True))):
            return None
        options = zip(LOSS_OPTIONS, (7, self._labels.flip(1), 1), strict=True)
        obeyed = frozenset(name for name, value in options if probing.attempt(self._obeys, maths, name, value))
        hidden, labels = self._noise(*self._mask.shape, _WIDTH), self._labels
        balancing = probing.attempt(
            learn_balancing, self._copy, lambda routed: self._call(hidden, routed, labels=labels), self._mask
        )
        return replace(maths, loss_options=obeyed, balancing=balancing)

    def _trunk(self, *args: Any, **kwargs: Any) -> _TrunkOutput:
        self._given = dict(zip(list(self._trunk_signature.parameters)[1:], args, strict=False), **kwargs)
        if self._output is None:
            raise _TrunkReachedError
        return self._output

    def _call(self, hidden: Tensor, router_logits: Any = None, **options: Any) -> Any:
        self._output = _TrunkOutput(hidden, router_logits)
        if router_logits or getattr(self._copy.config.get_text_config(), "output_router_logits", False):
            options["output_router_logits"] = bool(router_logits)
        return self._copy(input_ids=self._mask + 1, attention_mask=self._mask, return_dict=True, **options)

    def _trunk_arguments(self, **options: Any) -> dict[str, Any]:
        self._output, self._given = None, {}
        try:
            self._copy(**{"input_ids": self._mask + 1} | options)
        except Exception:  # the trunk was reached, or else the model has computed with an argument
            return self._given
        return {}

    def _with_arguments(self, maths: HeadMaths) -> HeadMaths:
        def is_passed(name: str) -> bool:
            value = self._mask + 1 if name in ("input_ids", "attention_mask") else _Named(name)
            return self._trunk_arguments(**{name: value}).get(name) is value

        named = [each for each in named_arguments(type(self._copy)) if each not in _OWN_ARGUMENTS]
        unasked = self._trunk_arguments().items()
        defaults = tuple(
            each for each in unasked if each[1] is not None and each[0] not in ("input_ids", "return_dict")
        )
        if not is_passed("input_ids") or not all(isinstance(value, int | float | str) for _, value in defaults):
            raise ValueError("it makes inputs of its own for its trunk")
        passed = frozenset(filter(is_passed, named))
        return replace(maths, passed=passed, passes_others=is_passed("max_length_q"), defaults=defaults)

    @torch.no_grad()
    def _with_logits(self, maths: HeadMaths) -> HeadMaths:
        """A cap leaves tiny logits as they are, and is all that remains of huge ones."""
        hidden = self._noise(*self._mask.shape, _WIDTH)
        output = self._call(hidden * 2**-20)
        plain, logits = (each[..., :_WIDTH].double() for each in (self._head(hidden * 2**-20), output.logits))
        scale = float((plain * logits).sum() / plain.square().sum())
        largest = float(self._call(hidden * 2**50).logits.max())
        with self._head.register_forward_hook(lambda *given: given[2].bfloat16()):
            widens = self._call(hidden).logits.dtype == torch.float32
        values = {each.name: getattr(output, each.name) for each in dataclasses.fields(output) if each.name != "logits"}
        if not all(isinstance(each, _Named | None) for each in values.values()):
            raise ValueError("it returns more than its trunk does")
        fields = [(name, str(each or name)) for name, each in values.items() if each or name == "router_logits"]
        return replace(
            maths,
            scale=1.0 if abs(scale - 1) < 1e-6 else scale,
            cap=largest if largest < _LARGEST_CAP else None,
            widens=widens,
            output_class=type(output),
            fields=tuple(fields),
        )

    def _obeys(self, maths: HeadMaths, name: str, value: Any) -> bool:
        labels = self._labels.clamp(min=0) if name == "ignore_index" else self._labels
        hidden = self._noise(*labels.shape, _WIDTH)
        with torch.no_grad():
            own = self._call(hidden, labels=labels, **{name: value}).loss
            return probing.close(self._ours(maths, hidden, labels, {name: value})[0], own)

    def _agrees(self, maths: HeadMaths, scale: float, trains: bool) -> bool:
        hidden = self._noise(*self._mask.shape, _WIDTH, scale=scale).requires_grad_()
        self._copy.train(trains)
        output = self._call(hidden, labels=self._labels)
        loss, logits = self._ours(maths, hidden, self._labels, {})
        pairs = [(loss, output.loss), (logits, output.logits)]
        if scale == 1:  # where a softmax is saturated, its gradient is mostly rounding
            pairs.append((torch.autograd.grad(loss, hidden)[0], torch.autograd.grad(output.loss, hidden)[0]))
        return all(probing.close(ours.detach(), own.detach()) for ours, own in pairs)

    def _ours(self, maths: HeadMaths, hidden: Tensor, labels: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        logits = maths.finish(self._head(hidden))

        def summed(targets: Tensor, ignored: int) -> Tensor:
            rows = logits.flatten(0, 1)
            return functional.cross_entropy(rows, targets.flatten(), ignore_index=ignored, reduction="sum")

        return mean_loss(summed, labels, options), logits


def named_arguments(kind: Any) -> list[str]:
    """Those of a class's `forward`, but for `*args` and `**kwargs`."""
    parameters = inspect.signature(kind.forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
