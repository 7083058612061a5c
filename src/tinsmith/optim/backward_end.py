"""Learns when the user's `backward()` ends, though reentrant checkpoints run passes of their own inside it."""

import weakref
from collections.abc import Callable

import torch


class BackwardEnd:
    """Made during a backward pass. Calls `action` at the end of the outermost one, unless that fails."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._callback: Callable[[], object]
        self._wait()

    @property
    def expected(self) -> bool:
        """False once the pass is over. One that fails drops its callbacks uncalled, which is the only sign of it."""
        return self._callback() is not None

    def _wait(self) -> None:
        def callback() -> None:
            # At the end of an inner pass, the current node is the outer pass's that started it.
            node = torch._C._current_autograd_node()
            if node is None:
                self._action()
                return

            def resume(*_: object) -> None:
                hook.remove()
                self._wait()

            hook = node.register_hook(resume)
            self._callback = weakref.ref(resume)

        self._callback = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)
