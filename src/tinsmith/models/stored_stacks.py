"""Reads a stack of experts from a model's files one expert at a time, whether they hold it stacked or apart."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tinsmith.models.files.stored_weights import Conversion, StoredWeights, conversions, locate_keys


@dataclass
class StoredStack:
    """The stored tensors that make one of the model's stacks, and nothing else."""

    model: Any
    stored: StoredWeights
    shape: torch.Size
    parts: list[list[str]]  # the keys of each expert; or one list, for all experts
    conversion: Conversion | None = None  # from a part to the model's layout

    @property
    def keys(self) -> list[str]:
        return [key for part in self.parts for key in part]

    @property
    def is_quantized(self) -> bool:
        """Whether its one key holds the bytes that a quantized model saved."""
        return self.keys[0] in self.stored.quantized

    def matrices(self) -> Iterator[Tensor]:
        """Each expert's, laid out as the model's."""
        for part in self.parts:
            if self.conversion is None:
                yield from (self.stored.read_rows(part[0], index, index + 1)[0] for index in range(self.shape[0]))
            else:
                yield from self._converted(part, self.stored.read)[self.conversion.name]

    def as_stored(self, matrices: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The inverse of `matrices`: the keys, with these values in them."""
        remaining, places = iter(matrices), None
        for part in self.parts:
            values = stacked(remaining, self.shape[0] // len(self.parts))
            if self.conversion is None or self.is_quantized:
                yield part[0], values
                continue
            places = self._places(part) if places is None else places
            flat = values.new_empty(values.numel())
            flat[places] = values.flatten()
            shapes = [self.stored.shapes[key] for key in part]
            for key, shape, piece in zip(part, shapes, flat.split([each.numel() for each in shapes]), strict=True):
                yield key, piece.view(shape).clone() if len(part) > 1 else piece.view(shape)

    def fits(self) -> bool:
        if self.is_quantized:
            return len(self.keys) == 1
        if self.conversion is None:
            return self.stored.shapes[self.keys[0]] == self.shape
        if len({tuple(self.stored.shapes[key] for key in part) for part in self.parts}) > 1:
            return False
        try:
            made = self._converted(self.parts[0], lambda key: torch.empty(self.stored.shapes[key], device="meta"))
        except (IndexError, RuntimeError, ValueError):
            return False
        wanted = (self.shape[0] // len(self.parts), *self.shape[1:])
        return {name: each.shape for name, each in made.items()} == {self.conversion.name: wanted}

    def _places(self, part: list[str]) -> Tensor:
        """Where each converted element lies in the part's tensors, laid end to end. A conversion only moves them."""
        sizes = [self.stored.shapes[key].numel() for key in part]
        indices = dict(zip(part, torch.arange(sum(sizes), dtype=torch.int32).split(sizes), strict=True))
        (moved,) = self._converted(part, lambda key: indices[key].view(self.stored.shapes[key])).values()
        return moved.flatten()

    def _converted(self, part: list[str], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        conversion: Any = self.conversion
        rule = copy.deepcopy(conversion.rule)
        for key in part:
            rule.add_tensor(conversion.name, key, conversion.patterns[key], functools.partial(read, key))
        made = rule.convert(conversion.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def stored_stacks(model: Any, stored: StoredWeights, names: Collection[str]) -> dict[str, StoredStack]:
    """Those of the unquantized `model`'s stacks that can be read so. Others have other shapes, or share their keys."""
    if not names:
        return {}
    shapes = {name: model.get_parameter(name).shape for name in names}
    located = locate_keys(model, stored.shapes).items()
    found = {name: StoredStack(model, stored, shapes[name], [[key]]) for key, name in located if name in shapes}
    for conversion in conversions(model, stored.shapes):
        if (shape := shapes.get(conversion.name)) is not None:
            by_pattern = defaultdict(list)
            for key, pattern in conversion.patterns.items():
                by_pattern[pattern].append(key)
            is_apart = all(len(keys) == shape[0] for keys in by_pattern.values())
            parts = [list(keys) for keys in zip(*by_pattern.values(), strict=True)] if is_apart else None
            found[conversion.name] = StoredStack(model, stored, shape, parts or [list(conversion.patterns)], conversion)
    return {name: each for name, each in found.items() if each.fits()}


def stacked(matrices: Iterator[Tensor], count: int, device: torch.device | str = "cpu") -> Tensor:
    """The next `count` of them in one tensor. Unlike `torch.stack`, it holds none twice."""
    first = next(matrices)
    result = first.new_empty(count, *first.shape, device=device)
    result[0] = first
    for index in range(1, count):
        result[index] = next(matrices)
    return result
