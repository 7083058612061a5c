"""One token for each row, with fixed shapes and nothing read on the host, so that it can be replayed."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from tinsmith.generation.angles import settled_angles
from tinsmith.generation.choosing import Chooser
from tinsmith.generation.context import Context
from tinsmith.generation.fixed_cache import FixedCache
from tinsmith.generation.matmuls import Matmul, matmuls_of
from tinsmith.generation.overriding import overridden
from tinsmith.generation.tables import StagedTables
from tinsmith.replay.steps import Steps


class Step:
    """Reads the chooser's tokens, and chooses the next. Without `steps` the same calls are made from Python."""

    def __init__(self, context: Context, chooser: Chooser, steps: Steps | None) -> None:
        self._model, self._chooser, self._steps = context.architecture.model, chooser, steps
        self._cache = FixedCache(context)
        self._tables = StagedTables(self._model)
        self._run: Callable[[], list[Tensor]] = self._compute
        self._angles = settled_angles(self._model)
        self._matmuls: list[Matmul] = []

    @property
    def needs_host(self) -> bool:
        """Whether the host has to see a token before the step that reads it is queued."""
        return bool(self._tables) or not self._chooser.is_greedy

    def follow_context(self) -> None:
        """Must be called once anything else has changed the context."""
        self._cache.room = 0

    def __call__(self) -> Tensor | None:
        """What the chooser takes on the host. None if the step went wrong, and all rows have to be read again."""
        if self._tables:
            self._tables.fetch(self._chooser.tokens)
        if self._cache.room == 0:
            self._cache.prepare()
            self._bind()
        output, *hits = self._run()
        self._cache.count_step()
        if all(each.all() for each in hits):
            return output
        self._tables.give_up()
        return None

    def _compute(self) -> list[Tensor]:
        tokens, hits = self._chooser.tokens, list[Tensor]()
        forwards = self._tables.forwards(tokens, hits) | self._angles
        for each in self._matmuls:
            forwards |= each.forwards()
        with overridden(forwards):
            logits = self._cache.forward(tokens)
        return [self._chooser.on_device(logits), *hits]

    def _bind(self) -> None:
        self._matmuls = matmuls_of(self._model, self._chooser.tokens.device)
        if self._steps is None:
            return
        weights = [*dict.fromkeys(_tensors_of(self._model)), *(each for one in self._matmuls for each in one.joined)]
        caches, state = self._cache.buffers, [*self._chooser.state, *self._cache.state, *self._tables.rows]
        self._run = self._steps.bind(self._compute, bool(self._tables), weights=weights, caches=caches, state=state)


def _tensors_of(model: nn.Module) -> Iterator[Any]:
    """Parameters, buffers and plain attributes that are in memory."""
    for module in model.modules():
        for held in (module._parameters, module._buffers, vars(module)):
            yield from (each for each in held.values() if type(each) in (Tensor, nn.Parameter))
