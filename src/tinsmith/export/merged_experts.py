"""The stacks of experts that an export changes: dequantized, rounded as in training, or with an adapter folded in."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.devices import release_cache
from tinsmith.models.expert_loading import wanted_stacks
from tinsmith.models.files.stored_weights import StoredWeights
from tinsmith.models.merging import fold_experts
from tinsmith.models.stored_stacks import stacked, stored_stacks
from tinsmith.nn.expert_adapters import adapted_experts
from tinsmith.nn.experts import ExpertAdapter
from tinsmith.nn.quantized_experts import stacks_of
from tinsmith.ops.quantization import QuantizedLayout


class MergedExperts:
    """The part of `MergedWeights` that is about experts. No more than one stack is in memory, and mostly one expert."""

    def __init__(
        self,
        empty: Any,
        stored: StoredWeights,
        scheme: str,
        only: Collection[str] | None,
        trained_dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        self._scheme, self._trained_dtype, self._device = scheme, trained_dtype, device
        self._stacks = {f"{name}.{each.name}": each for name, part in empty.named_modules() for each in stacks_of(part)}
        self._files = stored_stacks(empty, stored, self._stacks)
        self._rounded = set(wanted_stacks(empty, scheme, only))
        self._adapters: dict[str, list[ExpertAdapter]] = {}
        self._joined: set[str] = set()

    def take_adapters(self, model: nn.Module) -> None:
        """Takes peft's wrappers off the experts."""
        for name in dict.fromkeys(name.rpartition(".")[0] for name in self._stacks):
            if adapted := adapted_experts(model.get_submodule(name)):
                model.set_submodule(name, adapted[0])
                self._adapters |= {f"{name}.{each.stack}": adapted[1] for each in adapted[1]}

    def join(self) -> bool:
        """Has `as_stored` give one stack where the files have tensors for each expert. Returns whether they have."""
        self._joined = {name for name, files in self._files.items() if len(files.parts) > 1}
        return bool(self._joined)

    def stored_as_in_memory(self) -> list[str]:
        """The stacks whose one key is their name, as in the files of a quantized model."""
        return [name for name, files in self._files.items() if files.keys == [name]]

    def unreadable(self) -> set[str]:
        """The stacks that would change, but that the files hold in a form that cannot be read so."""
        return (self._rounded | self._adapters.keys()) - self._files.keys()

    def names_by_key(self) -> dict[str, str]:
        """The stack of each stored key that changes."""
        changed = self._rounded | self._adapters.keys() | self._joined
        files = {name: each for name, each in self._files.items() if name in changed or each.is_quantized}
        return {key: name for name, each in files.items() for key in each.keys}

    def counts_of_bytes(self) -> dict[str, int]:
        """The elements that are written for each key that is stored quantized."""
        return {each.keys[0]: each.shape.numel() for each in self._files.values() if each.is_quantized}

    def as_stored(self, name: str, key: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """All of a stack's keys if `key` is its first, and otherwise none."""
        if key != self._files[name].parts[0][0]:
            return
        if name in self._joined:
            yield f"{key.rpartition('.0.')[0]}.{self._stacks[name].name}", self.whole(name, dtype)
        else:
            yield from self._files[name].as_stored(self._matrices(name, dtype))

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        return stacked(self._matrices(name, dtype), self._files[name].shape[0])

    def _matrices(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        release_cache(torch.device("cpu"))
        stack, files = self._stacks[name], self._files[name]
        if files.is_quantized:
            quantized = files.stored.read(files.keys[0]).to(self._device)
            matrices = stack.matrices(quantized, stack.layout_of(quantized), self._trained_dtype or torch.float32)
        elif name in self._rounded:
            trained = self._trained_dtype or files.stored.dtypes[files.keys[0]]
            quantized = stack.quantize((each.to(trained) for each in files.matrices()), self._scheme, self._device)
            matrices = stack.matrices(quantized, QuantizedLayout.of(quantized), trained)
        else:
            matrices = (each.to(self._device) for each in files.matrices())
        return fold_experts(stack, matrices, self._adapters.get(name, []), dtype)
