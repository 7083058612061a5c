"""Has each layer of a transformers model replayed from a tape. Its own hooks, such as FSDP2's, stay outside."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.models.patching.checkpointing import WITHIN, patch_checkpointing
from tinsmith.models.patching.head_maths import named_arguments
from tinsmith.models.patching.masks import CausalMask
from tinsmith.models.patching.samples import CACHE_KEYWORDS
from tinsmith.nn.checkpoint import checkpoint
from tinsmith.nn.instances import override_methods
from tinsmith.replay.layers import Layers

_LAYERS = "__tinsmith_replay__"


def replayable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost of those that transformers can checkpoint."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, GradientCheckpointingLayer) and not any(name.startswith(f"{each}.") for each in found):
            found[name] = module
    return found


def replay_layers(model: nn.Module, *, graphs: bool = True) -> list[str]:
    """Returns the names of the layers."""
    tapes, layers = layers_of(model) or Layers(_is_idle), replayable_layers(model)
    tapes.graphs = graphs
    for layer in layers.values():
        vars(layer)[_LAYERS] = tapes
        override_methods(layer, _replayed)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            patch_checkpointing(module)
            if "use_cache" in named_arguments(type(module)):
                override_methods(module, _training_without_cache)
    return list(layers)


def layers_of(model: nn.Module) -> Layers | None:
    return next((vars(each)[_LAYERS] for each in model.modules() if _LAYERS in vars(each)), None)


def _is_idle(hook: Any) -> bool:
    """The first call with any `output_...` hooks all that can be asked for, for good. Each hook serves one key."""
    if getattr(hook, "__name__", "") != "output_capturing_hook":
        return False
    try:
        key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
        return key not in (hook.__globals__["_active_collector"].get() or ())
    except (AttributeError, LookupError, TypeError, ValueError):  # transformers has changed it
        return False


def _replayed(base: Any) -> dict[str, Any]:
    """Its checkpoint goes inside the tapes, so that the recomputation is recorded too."""
    signature = inspect.signature(base.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_checkpointed = kwargs.pop(WITHIN, False)

        def eager(*args: Any, **kwargs: Any) -> Any:
            function = functools.partial(base.forward, self, **kwargs)
            return checkpoint(function, *args) if is_checkpointed else function(*args)

        if torch.compiler.is_compiling() or _LAYERS not in vars(self):  # a probe's stand-in has no tapes
            return eager(*args, **kwargs)
        layers = vars(self)[_LAYERS]
        with layers.gate:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Cache) or (isinstance(value, Tensor) and value.is_meta):
                    return eager(*args, **kwargs)
                if isinstance(value, CausalMask):  # it asks the device once for all layers, which a tape cannot
                    value.segments(kwargs.get("position_ids"), kwargs.get("seq_idx"))
            return layers.run(self, eager, is_checkpointed, args, kwargs)

    vars(forward)["__signature__"] = signature
    return {"forward": forward, WITHIN: True}


def _training_without_cache(base: Any) -> dict[str, Any]:
    """By default transformers fills a cache even in training, and a layer that does so cannot be replayed."""
    named = named_arguments(base)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training and torch.is_grad_enabled() and "use_cache" not in named[: len(args)]:
            given = dict(zip(named, args, strict=False), **kwargs)
            if all(given.get(name) is None for name in ("use_cache", *CACHE_KEYWORDS)):
                kwargs["use_cache"] = False
        return base.forward(self, *args, **kwargs)

    vars(forward)["__signature__"], forward.__doc__ = inspect.signature(base.forward), base.forward.__doc__
    return {"forward": forward}
