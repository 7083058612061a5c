"""diffusers' attention. Its processors stay in place, and run with Tinsmith's ops under the names that they call.

So whatever later swaps a processor, as `fuse_qkv_projections` and `load_ip_adapter` do, gets those ops too.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from diffusers.models import attention_dispatch, attention_processor
from diffusers.models.transformers import transformer_flux
from torch import Tensor, nn
from torch.nn import functional

from tinsmith import ops
from tinsmith.models.patching.recognition import unknown
from tinsmith.nn.instances import has_overrides, override_methods, runs_its_class_forward

_MODULES = (attention_processor.Attention, transformer_flux.FluxAttention)
_STORING_SCORES = (attention_processor.AttnProcessor, attention_processor.SlicedAttnProcessor)
_OWN_FUNCTION = "scaled_dot_product_attention"
_DISPATCHER = "dispatch_attention_fn"

_functional = ModuleType("functional")
vars(_functional).update(vars(functional) | {_OWN_FUNCTION: ops.scaled_dot_product_attention})


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    keywords: frozenset[str]


# By the class of a processor. A dict, because torch.compile would trace through functools' cache.
_calls: dict[type, _Call | None] = {}


def is_attention(module: nn.Module) -> bool:
    return hasattr(type(module), "set_processor")


def is_flux_attention(module: nn.Module) -> bool:
    return isinstance(module, transformer_flux.FluxAttention)


def fuse_attention(module: Any) -> str | None:
    """Returns why not, if the module is left as it was."""
    known = has_overrides(module, _attending) or any(type(module).forward is each.forward for each in _MODULES)
    if not (known and runs_its_class_forward(module)):
        return unknown(module)
    if _call_for(module) is None:
        return f"its processor, {type(module.processor).__name__}, is not known to do the same maths"
    if not _is_native(*(getattr(module.processor, name, None) for name in ("_attention_backend", "_parallel_config"))):
        return "it is set to another of diffusers' attention back ends"
    override_methods(module, _attending)
    return None


def _attending(base: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _call_for(self)
        if call is None:
            return base.forward(self, *args, **kwargs)
        # As in diffusers, a block hands every processor the keywords that any of them may want.
        return call.function(self.processor, self, *args, **{n: v for n, v in kwargs.items() if n in call.keywords})

    return {"forward": forward}


def _call_for(module: Any) -> _Call | None:
    kind = type(module.processor)
    # These differ from the plain processor only in taking the module's own scale, and in ignoring its norms.
    if kind in _STORING_SCORES and module.scale_qk and module.norm_q is None and module.norm_k is None:
        kind = attention_processor.AttnProcessor2_0
    if kind not in _calls:
        _calls[kind] = _rebound(inspect.getattr_static(kind, "__call__", None))
    return _calls[kind]


def _rebound(function: Any) -> _Call | None:
    if not isinstance(function, FunctionType):
        return None
    scope, names = function.__globals__, function.__code__.co_names
    ours: dict[str, Any]
    if scope is vars(attention_processor) and _OWN_FUNCTION in names:
        ours = {"F": _functional}
    elif scope is vars(transformer_flux) and _DISPATCHER in names:
        ours = {_DISPATCHER: _attend, "apply_rotary_emb": _rotate}
    else:
        return None
    # Given the name of a module, torch.compile would read the globals from there.
    scope = {name: value for name, value in scope.items() if name != "__name__"} | ours
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return _Call(copy, frozenset(inspect.signature(function).parameters))


def _is_native(backend: Any, parallel_config: Any) -> bool:
    backend = backend or attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]
    return parallel_config is None and backend == attention_dispatch.AttentionBackendName.NATIVE


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    backend: Any = None,
    parallel_config: Any = None,
    **options: Any,
) -> Tensor:
    """Flux's layout is [batch, length, heads, width]."""
    if not _is_native(backend, parallel_config):
        options |= {"backend": backend, "parallel_config": parallel_config}
        return attention_dispatch.dispatch_attention_fn(query, key, value, attn_mask, **options)
    if attn_mask is not None and attn_mask.shape == key.shape[:2]:
        attn_mask = attn_mask[:, None, None]
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return ops.scaled_dot_product_attention(query, key, value, attn_mask, **options).transpose(1, 2)


def _rotate(x: Tensor, tables: tuple[Tensor, Tensor], sequence_dim: int) -> Tensor:
    """Flux's tables give each angle twice, for the two neighbouring channels of its pair."""
    cos, sin = (table[:, ::2].to(x.device) for table in tables)
    return ops.rope(x.transpose(sequence_dim, 2), cos, sin, interleaved=True).transpose(sequence_dim, 2)
