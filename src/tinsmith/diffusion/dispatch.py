"""Runs diffusers' own code with Tinsmith's attention, under the names by which that code calls torch's.

No model is listed. Whichever of diffusers' methods reaches the shared dispatcher or torch's function, by itself or
through functions of its file, gets a copy with other globals.
"""

import inspect
from types import FunctionType, ModuleType
from typing import Any

from diffusers.models import attention_dispatch
from torch import Tensor
from torch.nn import functional

from tinsmith import ops
from tinsmith.diffusion.families import FUSED_PARTS
from tinsmith.nn.instances import with_globals

_OWN_FUNCTION = "scaled_dot_product_attention"
_ROUTING = ("backend", "parallel_config")

_functional = ModuleType("functional")
vars(_functional).update(vars(functional) | {_OWN_FUNCTION: ops.scaled_dot_product_attention})


def redirected_methods(kind: type) -> dict[str, Any]:
    """Those of a class that attend, as copies. It has none if its calls begin outside diffusers."""
    methods = {name: each for owner in reversed(kind.__mro__) for name, each in vars(owner).items()}
    if not any(_is_from_diffusers(methods.get(name)) for name in ("forward", "__call__")):
        return {}
    copies = {name: _redirected(each) for name, each in methods.items() if _is_from_diffusers(each)}
    return {name: each for name, each in copies.items() if each is not None}


def _is_from_diffusers(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__module__.startswith("diffusers.")


def _redirected(function: Any, callers: tuple[Any, ...] = ()) -> FunctionType | None:
    parts = FUSED_PARTS.get(function.__module__)
    replaced = parts.functions if parts else {}
    function = replaced.get(function.__qualname__, function)
    inner, ours = inspect.unwrap(function), dict[str, Any]()
    names = inner.__code__.co_names
    for name in names:
        if (value := inner.__globals__.get(name)) is attention_dispatch.dispatch_attention_fn:
            ours[name] = _attend
        elif value is functional and _OWN_FUNCTION in names:
            ours[name] = _functional
        elif _is_from_diffusers(value) and value.__globals__ is inner.__globals__ and value not in callers:
            ours |= {name: copy} if (copy := _redirected(value, (*callers, value))) else {}
    return with_globals(function, ours | dict(replaced)) if ours else None


def is_native(backend: Any, parallel_config: Any) -> bool:
    """Whether the dispatcher would call torch's plain function."""
    backend = backend or attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]
    return parallel_config is None and backend == attention_dispatch.AttentionBackendName.NATIVE


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *more: Any, **options: Any
) -> Any:
    """The dispatcher's layout is [batch, length, heads, width]."""
    routing = {name: options.pop(name, None) for name in _ROUTING}
    if options.get("attention_kwargs") or not is_native(**routing):
        dispatch: Any = attention_dispatch.dispatch_attention_fn
        return dispatch(query, key, value, attn_mask, *more, **routing, **options)
    options.pop("attention_kwargs", None)
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return ops.scaled_dot_product_attention(query, key, value, attn_mask, *more, **options).transpose(1, 2)
