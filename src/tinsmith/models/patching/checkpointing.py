"""A patched model's activation checkpointing, whether it is enabled before or after the patch.

transformers and diffusers keep the checkpoint function in an attribute of each layer. The default one is replaced by
Tinsmith's, which is faster. Any other stays, and is made to restore the state that torch does not know of.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.utils.checkpoint
from torch import nn

from tinsmith.nn.checkpoint import checkpoint
from tinsmith.nn.instances import override_methods
from tinsmith.nn.recomputation import with_backend_state

# A layer with this attribute checkpoints itself, when it is given this keyword.
WITHIN = "_tinsmith_checkpoints_within"
_ATTRIBUTE = "_gradient_checkpointing_func"
_DEFAULT = (torch.utils.checkpoint.checkpoint, (), {"use_reentrant": False})  # as a functools.partial holds it


def patch_checkpointing(model: nn.Module) -> None:
    """Wraps the checkpoint functions of a transformers or diffusers model, now and whenever they are set again."""
    override_methods(model, _wrapping_when_set)
    _wrap_checkpoints(model)


@dataclass(frozen=True)
class _CheckpointFunction:
    original: Callable[..., Any]
    is_default: bool
    is_within: bool

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_default and not kwargs:
            return function(*args, **{WITHIN: True}) if self.is_within else checkpoint(function, *args)
        return self.original(with_backend_state(function, args), *args, **kwargs)


def _wrap_checkpoints(model: nn.Module) -> None:
    for module in model.modules():
        if (given := vars(module).get(_ATTRIBUTE)) is not None:
            given = given.original if isinstance(given, _CheckpointFunction) else given
            is_default = isinstance(given, functools.partial) and (given.func, given.args, given.keywords) == _DEFAULT
            setattr(module, _ATTRIBUTE, _CheckpointFunction(given, is_default, hasattr(module, WITHIN)))


def _wrapping_when_set(base: Any) -> dict[str, Any]:
    def set_checkpointing(self: Any, *args: Any, **kwargs: Any) -> None:
        base._set_gradient_checkpointing(self, *args, **kwargs)
        _wrap_checkpoints(self)

    return {"_set_gradient_checkpointing": set_checkpointing}
