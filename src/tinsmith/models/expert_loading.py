"""Quantizes a model's experts as they are read, so that no more than one of them is in memory with 16 bits."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.models.files.stored_weights import StoredWeights, placeholder, used_rules
from tinsmith.models.layer_names import listed
from tinsmith.models.stored_stacks import StoredStack, stacked, stored_stacks
from tinsmith.models.streamed_loading import Supply
from tinsmith.nn.quantization import quantizable_stacks
from tinsmith.nn.quantized_experts import Stack


def wanted_stacks(model: nn.Module, scheme: str, only: Collection[str] | None) -> dict[str, Stack]:
    """The stacks of experts to quantize, by name. `only` is what an adapter's record lists."""
    return {} if scheme == "none" else listed(quantizable_stacks(model), only)


class ExpertLoader:
    """Fills the stacks that are to be quantized, those that the files hold so, and any `others` that are named."""

    def __init__(
        self, empty: Any, stored: StoredWeights, scheme: str, only: Collection[str] | None, others: Collection[str] = ()
    ) -> None:
        self._empty, self._stored, self._scheme = empty, stored, scheme
        self._wanted = set(wanted_stacks(empty, scheme, only))
        taken = self._wanted.union(others)
        found = stored_stacks(empty, stored, quantizable_stacks(empty)) if taken or stored.quantized else {}
        self.files = {name: each for name, each in found.items() if name in taken or each.is_quantized}

    def hide(self, state: dict[str, Any]) -> None:
        """In what transformers is given to load, puts a placeholder for each stack in place of its keys."""
        for name, files in self.files.items():
            for key in files.keys:
                del state[key]
            state[name] = placeholder(files.shape, self._empty.get_parameter(name).dtype)

    def supplies(self, model: Any, device: torch.device, quantized_from: torch.dtype | None) -> dict[str, Supply]:
        """`quantized_from` is what a weight is cast to before it is quantized, if not to the model's dtype."""

        def supply(name: str, stack: Stack) -> Supply:
            files, shape, is_wanted = self.files.get(name), stack.weight.shape, name in self._wanted
            dtype = quantized_from if quantized_from and is_wanted else stack.weight_dtype
            if files is not None and files.is_quantized:
                stored, adopt = self._stored.unread(files.keys[0]), functools.partial(self._adopt, stack)
                return Supply(lambda: stored.read().to(device), adopt, shape, torch.uint8, parts=[stored])

            def read() -> Tensor:
                # Without files, transformers has put it together.
                stored = stack.weight.detach() if files is None else files.matrices()
                matrices = (each.to(device).to(dtype) for each in stored)
                if is_wanted:
                    return _quantized(name, stack, matrices, self._scheme, device)
                return stacked(matrices, shape[0], device)

            def place(weight: Tensor) -> None:
                setattr(stack.experts, stack.name, nn.Parameter(weight, requires_grad=False))

            if is_wanted:
                return Supply(read, functools.partial(stack.adopt, scheme=self._scheme), shape, dtype, self._scheme)
            return Supply(read, place, shape, dtype, parts=_in_order(self.files[name]))

        stacks = quantizable_stacks(model).items()
        return {name: supply(name, stack) for name, stack in stacks if name in self.files or name in self._wanted}

    def keep_layout(self, model: Any) -> None:
        if self.files:  # so that, once merged, it is saved as it was stored
            model._weight_conversions = used_rules(self._empty, self._stored.shapes)

    def _adopt(self, stack: Stack, quantized: Tensor) -> None:
        scheme = stack.layout_of(quantized).scheme
        if self._scheme not in ("none", scheme):
            remedy = Phrase("for {}, give {model} the original", Setting("quantize", self._scheme))
            raise UsageError(f"the model was saved as {scheme}", remedy)
        stack.adopt(quantized, scheme)


def quantize_stack(name: str, stack: Stack, matrices: Iterable[Tensor], scheme: str, device: torch.device) -> None:
    """Gives the stack these experts' matrices, quantized, on `device`."""
    stack.adopt(_quantized(name, stack, matrices, scheme, device), scheme)


def _in_order(files: StoredStack) -> list[Any]:
    """Its stored tensors, if the stack is just their elements, one after another."""
    if files.conversion is not None and (files._places(files.parts[0]).diff() != 1).any():
        return []
    return list(map(files.stored.unread, files.keys))


def _quantized(name: str, stack: Stack, matrices: Iterable[Tensor], scheme: str, device: torch.device) -> Tensor:
    try:
        return stack.quantize(matrices, scheme, device)
    except UsageError as error:
        raise UsageError(Phrase("{}: {}", name, error.cause), error.remedy) from None
