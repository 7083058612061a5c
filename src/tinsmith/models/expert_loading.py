"""Quantizes a model's experts as they are read, so that no more than one of them is in memory with 16 bits."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.models.files.stored_weights import StoredWeights, placeholder, used_rules
from tinsmith.models.layer_names import listed
from tinsmith.models.stored_stacks import stored_stacks
from tinsmith.nn.quantization import quantizable_stacks
from tinsmith.nn.quantized_experts import Stack


def wanted_stacks(model: nn.Module, scheme: str, only: Collection[str] | None) -> dict[str, Stack]:
    """The stacks of experts to quantize, by name. `only` is what an adapter's record lists."""
    return {} if scheme == "none" else listed(quantizable_stacks(model), only)


class ExpertLoader:
    """Fills the stacks that end up quantized: those that are to be, and those that the files hold so."""

    def __init__(self, empty: Any, stored: StoredWeights, scheme: str, only: Collection[str] | None) -> None:
        self._empty, self._stored, self._scheme = empty, stored, scheme
        self._wanted = set(wanted_stacks(empty, scheme, only))
        found = stored_stacks(empty, stored, quantizable_stacks(empty)) if self._wanted or stored.quantized else {}
        self.files = {name: each for name, each in found.items() if name in self._wanted or each.is_quantized}

    def hide(self, state: dict[str, Any]) -> None:
        """In what transformers is given to load, puts a placeholder for each stack in place of its keys."""
        for name, files in self.files.items():
            for key in files.keys:
                del state[key]
            state[name] = placeholder(files.shape, self._empty.get_parameter(name).dtype)

    def fill(self, model: Any, device: torch.device, quantized_from: torch.dtype | None) -> None:
        """`quantized_from` is what a weight is cast to before it is quantized, if not to the model's dtype."""
        for name, stack in quantizable_stacks(model).items():
            files, dtype = self.files.get(name), quantized_from or stack.weight_dtype
            if files is not None and files.is_quantized:
                self._adopt(stack, self._stored.read(files.keys[0]).to(device))
            elif name in self._wanted:  # without files, transformers has put it together
                matrices = stack.weight.detach() if files is None else files.matrices()
                quantize_stack(name, stack, (each.to(device).to(dtype) for each in matrices), self._scheme, device)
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
    try:
        stack.adopt(stack.quantize(matrices, scheme, device), scheme)
    except UsageError as error:
        raise UsageError(Phrase("{}: {}", name, error.cause), error.remedy) from None
