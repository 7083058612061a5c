"""One token for each row, with fixed shapes and nothing read on the host, so that it can be replayed."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from tinsmith.generation.angles import settled_angles
from tinsmith.generation.choosing import Chooser
from tinsmith.generation.context import Context
from tinsmith.generation.fixed_cache import FixedCache
from tinsmith.generation.matmuls import matmuls_of
from tinsmith.generation.overriding import overridden
from tinsmith.generation.tables import StagedTables
from tinsmith.replay.steps import Steps


class Step:
    """Reads the chooser's tokens, and chooses the next. Without `steps` the same calls are made from Python."""

    def __init__(self, context: Context, chooser: Chooser, steps: Steps | None) -> None:
        self._model, self._chooser, self._steps = context.architecture.model, chooser, steps
        self._cache = FixedCache(context)
        self._tables = StagedTables(self._model)
        self._run: Callable[[], list[Tensor]] | None = None

    @property
    def needs_host(self) -> bool:
        """Whether the host has to see a token before the step that reads it is queued."""
        return bool(self._tables) or not self._chooser.is_greedy

    def follow_context(self) -> None:
        """Must be called once anything else has changed the context. The old buffers can then be freed."""
        self._run = None
        self._cache.let_go()

    def __call__(self) -> Tensor | None:
        """What the chooser takes on the host. None if the step went wrong, and all rows have to be read again."""
        if self._tables:
            self._tables.fetch(self._chooser.tokens)
        if self._run is None or self._cache.room == 0:
            self.follow_context()
            self._cache.prepare()
            self._run = self._bound()
        output, *hits = self._run()
        self._cache.count_step()
        if all(each.all() for each in hits):
            return output
        self._tables.give_up()
        return None

    def _bound(self) -> Callable[[], list[Tensor]]:
        model, chooser, cache, tables = self._model, self._chooser, self._cache, self._tables
        angles, matmuls = settled_angles(model), matmuls_of(model, chooser.tokens.device)

        def compute() -> list[Tensor]:
            hits: list[Tensor] = []
            forwards = tables.forwards(chooser.tokens, hits) | angles
            for each in matmuls:
                forwards |= each.forwards()
            with overridden(forwards):
                logits = cache.forward(chooser.tokens)
            return [chooser.on_device(logits), *hits]

        if self._steps is None:
            return compute
        weights = [*dict.fromkeys(_tensors_of(model)), *(tensor for each in matmuls for tensor in each.joined)]
        state = [*chooser.state, *cache.state, *tables.rows]
        return self._steps.bind(compute, bool(tables), weights=weights, caches=cache.buffers, state=state)


def _tensors_of(model: nn.Module) -> Iterator[Any]:
    """Parameters, buffers and plain attributes that are in memory."""
    for module in model.modules():
        for held in (module._parameters, module._buffers, vars(module)):
            yield from (each for each in held.values() if type(each) in (Tensor, nn.Parameter))
