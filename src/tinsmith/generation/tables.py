"""Embedding tables that stay on disk. A replayed step cannot read a file, so its rows are fetched before it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.generation.overriding import Forwards
from tinsmith.nn.deferred import DeferredParameter


class StagedTables:
    """It fetches the rows of the step's tokens. The step tells whether those were the ones that the model asked for."""

    def __init__(self, model: Any) -> None:
        tables = (each for each in model.modules() if isinstance(each, nn.Embedding) and "forward" not in vars(each))
        on_disk = [each for each in tables if isinstance(each._parameters.get("weight"), DeferredParameter)]
        # A smaller one is for something else than tokens.
        self._layers = [each for each in on_disk if each.num_embeddings >= model.config.get_text_config().vocab_size]
        self.rows: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._layers)

    def give_up(self) -> None:
        """From now on the model looks its rows up itself."""
        self._layers, self.rows = [], []

    def fetch(self, tokens: Tensor) -> None:
        fresh = [layer(tokens) for layer in self._layers]
        if [each.shape for each in fresh] == [each.shape for each in self.rows]:
            fresh = [each.copy_(values) for each, values in zip(self.rows, fresh, strict=True)]
        self.rows = fresh

    def forwards(self, tokens: Tensor, hits: list[Tensor]) -> Forwards:
        """For one step. Each lookup adds a tensor to `hits`: True where it was of the token that was fetched."""

        def forward(layer: nn.Module, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
            if kwargs or [getattr(each, "shape", None) for each in args] != [tokens.shape]:
                return type(layer).forward(layer, *args, **kwargs)
            hits.append(torch.eq(args[0], tokens))
            return rows.clone()

        return {
            each: functools.partial(forward, each, rows) for each, rows in zip(self._layers, self.rows, strict=True)
        }
