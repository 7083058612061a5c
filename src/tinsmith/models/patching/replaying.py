"""Has each layer of a transformers model replayed from a tape. Its own hooks, such as FSDP2's, stay outside."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.models.patching.head_maths import named_arguments
from tinsmith.models.patching.masks import CausalMask
from tinsmith.nn.checkpoint import checkpoint
from tinsmith.nn.instances import override_methods
from tinsmith.replay.layers import Layers

_LAYERS = "_tinsmith_replay"
_CHECKPOINTED = "_tinsmith_checkpointed"
_CACHES = ("cache", "past_key_values", "cache_params")


def replay_layers(model: nn.Module, *, graphs: bool = True) -> list[str]:
    """Returns the names of the layers."""
    layers = layers_of(model) or Layers()
    layers.graphs, names = graphs, []
    for name, module in model.named_modules():
        if isinstance(module, GradientCheckpointingLayer) and not (names and name.startswith(f"{names[-1]}.")):
            vars(module)[_LAYERS] = layers
            override_methods(module, _replayed)
            names.append(name)
        elif isinstance(module, PreTrainedModel) and "use_cache" in named_arguments(type(module)):
            override_methods(module, _training_without_cache)
    return names


def layers_of(model: nn.Module) -> Layers | None:
    return next((vars(each)[_LAYERS] for each in model.modules() if is_replayed(each)), None)


def is_replayed(module: nn.Module) -> bool:
    return _LAYERS in vars(module)


def checkpoint_within(function: Callable[..., Any], *args: Any) -> Any:
    """For a replayed layer's checkpoint. That goes inside the tapes, so its recomputation is recorded too."""
    return function(*args, **{_CHECKPOINTED: True})


def _replayed(base: Any) -> dict[str, Any]:
    signature = inspect.signature(base.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_checkpointed = kwargs.pop(_CHECKPOINTED, False)

        def eager(*args: Any, **kwargs: Any) -> Any:
            function = functools.partial(base.forward, self, **kwargs)
            return checkpoint(function, *args) if is_checkpointed else function(*args)

        if torch.compiler.is_compiling():
            return eager(*args, **kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, Cache) or (isinstance(value, Tensor) and value.is_meta):
                return eager(*args, **kwargs)
            if isinstance(value, CausalMask):  # it asks the device once for all layers, which a tape cannot
                value.segments(kwargs.get("position_ids"), kwargs.get("seq_idx"))
        return vars(self)[_LAYERS].run(self, eager, is_checkpointed, args, kwargs)

    vars(forward)["__signature__"] = signature
    return {"forward": forward}


def _training_without_cache(base: Any) -> dict[str, Any]:
    """By default transformers fills a cache even in training, and a layer that does so cannot be replayed."""
    named = named_arguments(base)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training and torch.is_grad_enabled() and "use_cache" not in named[: len(args)]:
            given = dict(zip(named, args, strict=False), **kwargs)
            if all(given.get(name) is None for name in ("use_cache", *_CACHES)):
                kwargs["use_cache"] = False
        return base.forward(self, *args, **kwargs)

    vars(forward)["__signature__"], forward.__doc__ = inspect.signature(base.forward), base.forward.__doc__
    return {"forward": forward}
