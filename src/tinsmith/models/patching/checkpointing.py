"""Keeps two of transformers' services right on a patched model: activation checkpointing and the paged cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.utils.checkpoint
from torch import Tensor, nn

from tinsmith.models.patching.attention import IMPLEMENTATION
from tinsmith.nn.checkpoint import checkpoint
from tinsmith.nn.instances import apply_change
from tinsmith.nn.recomputation import repeatable

_CHECKPOINT = "_gradient_checkpointing_func"


@dataclass(frozen=True)
class _RepeatingCheckpoint:
    checkpoint: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        devices = [each.device for each in args if isinstance(each, Tensor)]
        takes_ours = not torch.compiler.is_compiling() and not kwargs and _is_usual(self.checkpoint)
        run = checkpoint if takes_ours else self.checkpoint
        return run(repeatable(function, devices[0]) if devices else function, *args, **kwargs)


def patch_checkpointing(model: nn.Module) -> None:
    apply_change(model, _services)
    _repeat_checkpoints(model)


def _repeat_checkpoints(model: nn.Module) -> None:
    for module in model.modules():
        given = vars(module).get(_CHECKPOINT)
        if given is not None and not isinstance(given, _RepeatingCheckpoint):
            setattr(module, _CHECKPOINT, _RepeatingCheckpoint(given))


def _is_usual(given: object) -> bool:
    """torch's non-reentrant checkpoint, with no other option."""
    usual = (torch.utils.checkpoint.checkpoint, (), {"use_reentrant": False})
    return isinstance(given, functools.partial) and (given.func, given.args, given.keywords) == usual


def _services(base: Any) -> dict[str, Any]:
    def set_checkpointing(self: Any, *args: Any, **kwargs: Any) -> None:
        base._set_gradient_checkpointing(self, *args, **kwargs)
        _repeat_checkpoints(self)

    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The paged cache works with transformers' own attention only. Its manager puts ours back when it stops."""
        if self.config._attn_implementation != IMPLEMENTATION:
            return base.init_continuous_batching(self, *args, **kwargs)
        self.set_attn_implementation("sdpa" if self._supports_sdpa else "eager")
        try:
            manager = base.init_continuous_batching(self, *args, **kwargs)
        except BaseException:
            self.set_attn_implementation(IMPLEMENTATION)
            raise
        manager._original_attn_impl = IMPLEMENTATION
        return manager

    methods = {"_set_gradient_checkpointing": set_checkpointing, "init_continuous_batching": init_continuous_batching}
    return {name: method for name, method in methods.items() if hasattr(base, name)}
