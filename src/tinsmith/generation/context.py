"""The tokens that a model has read, in a batch that is padded on the left. It reads more of them eagerly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tinsmith.data.rows.lengths import padded_size
from tinsmith.generation.architecture import Architecture
from tinsmith.generation.cache import capacity_for, growing_layers, recurrent_state
from tinsmith.models.sight.inputs import Features, lay_out, showing

Rows = Sequence[Sequence[int]]


class Context:
    def __init__(self, architecture: Architecture, pictures: Sequence[Features] = ()) -> None:
        self._pictures = pictures
        self.architecture = architecture
        self.cache: Any = None
        self.padding: list[int] = []  # of each row
        self.lags: list[
            int
        ] = []  # how far each row's positions are behind the width: its padding, and what M-RoPE saves
        self.width = 0  # of what has been read, with the padding

    def clear(self, rows: Rows, *, reuses: bool = False) -> list[list[int]]:
        """Forgets everything, and returns these rows as they must be read. It `reuses` the cache's memory."""
        longest = max(map(len, rows))
        width = padded_size(longest) if self.architecture.few_shapes else longest
        if reuses and self.cache is not None and len(rows) == len(self.padding):
            self.cache.reset()
        else:
            self.cache = self.architecture.new_cache()
        self.padding, self.width = [width - len(row) for row in rows], 0
        self.lags = list(self.padding)
        return [[row[0]] * count + list(row) for row, count in zip(rows, self.padding, strict=True)]

    def expect(self, width: int) -> None:
        """Has the cache make room for so many when it next grows."""
        for layer in growing_layers(self.cache):
            layer.expected = width

    def read(self, tokens: Rows) -> Tensor:
        """Adds as many tokens to each row. Returns [rows, vocab_size] logits for the one after them."""
        architecture, device, start = self.architecture, self.architecture.device, self.width
        self.width += len(tokens[0])
        mask = positions = None  # unless they are needed, since attention is quicker without a mask
        if architecture.few_shapes or any(self.padding):
            padding = torch.tensor(self.padding, device=device)[:, None]
            places = torch.arange(self._mask_width(len(tokens[0])), device=device)
            mask = (places >= padding) & (places < self.width)
        inputs, seen = torch.tensor(tokens, device="cpu"), None
        if mask is not None or any(self.lags):
            lags = torch.tensor(self.lags, device="cpu")[:, None]
            positions = (torch.arange(start, self.width, device="cpu") - lags).clamp(min=0)
        if self._pictures:
            inputs, seen = lay_out(inputs, positions, self._pictures.__getitem__)
        if seen and seen.positions is not None:
            self.lags = (self.width - 1 - seen.positions[1:, :, -1].amax(0)).tolist()
        positions = positions if positions is None else positions.to(device)
        with showing(architecture.model, seen and seen.to(device)) as keywords:
            logits, self.cache = architecture.forward(inputs.to(device), self.cache, mask, positions, **keywords)
        return logits

    def plain(self, rows: Rows) -> list[list[int]]:
        """With the model's own tokens in the places of pictures."""
        if not self._pictures:
            return [*map(list, rows)]
        return [
            lay_out(torch.tensor([row], device="cpu"), None, self._pictures.__getitem__)[0][0].tolist() for row in rows
        ]

    def rewind(self, width: int) -> bool:
        """Forgets the tokens after so many, if it can."""
        if width < self.width:
            layers = [layer for layer in growing_layers(self.cache) if layer.length]
            if recurrent_state(self.cache) or not all(layer.can_rewind(width) for layer in layers):
                return False
            for layer in layers:
                layer.length = width
        self.width = width
        return True

    def _mask_width(self, added: int) -> int:
        if not self.architecture.few_shapes:
            return self.width
        whole = (layer.get_mask_sizes(added)[0] for layer in growing_layers(self.cache) if not layer.is_sliding)
        return next(whole, capacity_for(self.width))
