"""What replaying a model's layers adds to a run's memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tinsmith.nn.recomputation import is_in_backward
from tinsmith.replay.graphs import MOST_ARENA_BYTES, MOST_CALLS
from tinsmith.replay.layers import MOST_GRADIENT_BYTES, most_elements
from tinsmith.sizes import MIB

_WORKSPACE_BYTES = 96 * MIB  # cuBLAS has its own for the stream that captures
# The driver holds about 13 KiB for each call of a graph, on the card and the host together.
_CALL_BYTES, _CALLS_PER_LAYER = 13 << 10, 256


class LayerUse(NamedTuple):
    """The most of any layer, in a dry run."""

    layers: int = 0
    elements: int = 0  # of its input
    passing: int = 0  # bytes, in either pass
    gradients: int = 0

    def gains(self, device_type: str, *, rows_vary: bool, share: int = 1) -> bool:
        """Whether any pass would be replayed."""
        is_short = rows_vary or self.elements <= share * most_elements(device_type)
        return is_short and self.gradients <= MOST_GRADIENT_BYTES

    def graph_bytes(self, *, rows_vary: bool) -> int:
        """Their arena lasts, beside what the rest of a step allocates. Longer rows than the limit run eagerly."""
        arena = self.passing * min(self.elements, most_elements("cuda")) // max(self.elements, 1) + self.gradients
        calls = MOST_CALLS if rows_vary else min(self.layers * _CALLS_PER_LAYER, MOST_CALLS)
        return min(arena, MOST_ARENA_BYTES) + _WORKSPACE_BYTES + calls * _CALL_BYTES


class LayerWatch:
    """Is told what a dry run holds after each call, and finds how much of that one layer's pass accounts for."""

    def __init__(self, layers: Sequence[nn.Module], hooks: ExitStack) -> None:
        sizes = (sum(each.nbytes for each in layer.parameters() if each.requires_grad) for layer in layers)
        self.use = LayerUse(len(layers), gradients=max(sizes, default=0))
        self._held = 0
        self._open: dict[nn.Module, int] = {}  # what was held as each began
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(self._begin, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(self._end))

    def see(self, held: int) -> None:
        self._held = held
        if self._open:
            self.use = self.use._replace(passing=max(self.use.passing, held - min(self._open.values())))

    def _begin(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_in_backward():
            hidden = _first_tensor((args, kwargs))
            self.use = self.use._replace(elements=max(self.use.elements, hidden.numel()))
            self._open[layer] = self._held - hidden.nbytes
            if hidden.requires_grad:
                hidden.register_hook(lambda _: self._close(layer))

    def _end(self, layer: nn.Module, _: object, result: Any) -> None:
        if not is_in_backward():
            kept, output = self._held - self._open.pop(layer), _first_tensor(result)
            if output.requires_grad:  # a graph has copies of what was saved
                output.register_hook(lambda _: self._open.update({layer: self._held - kept}))

    def _close(self, layer: nn.Module) -> None:
        self._open.pop(layer, None)


def _first_tensor(tree: object) -> Tensor:
    return next(each for each in tree_leaves(tree) if isinstance(each, Tensor))
