"""`tinsmith.patch` for the models and pipelines of diffusers.

Attention processors stay in place, and run with Tinsmith's ops under the names that they call. So whatever later swaps
a processor, as `fuse_qkv_projections` and `load_ip_adapter` do, gets those ops too.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from diffusers.models import attention_dispatch, attention_processor
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from tinsmith import ops
from tinsmith.diffusion.families import FUSED_PARTS
from tinsmith.models.patching import Part, PatchReport, checkpointing, norm, patch, probing
from tinsmith.nn import adapter_layers
from tinsmith.nn.embedding_gradient import sum_lookups_in_fp32
from tinsmith.nn.instances import has_overrides, override_methods, runs_its_class_forward, with_globals

_ATTENTIONS: list[Any] = [attention_processor.Attention, *(kind for each in FUSED_PARTS for kind in each.attention)]
_STORING_SCORES = (attention_processor.AttnProcessor, attention_processor.SlicedAttnProcessor)
_OWN_FUNCTION = "scaled_dot_product_attention"
_DISPATCHER = "dispatch_attention_fn"

_functional = ModuleType("functional")
vars(_functional).update(vars(functional) | {_OWN_FUNCTION: ops.scaled_dot_product_attention})

_Call = tuple[Callable[..., Any], frozenset[str]]  # a processor's function, and the keywords that it takes
# By the class of a processor. A dict, because torch.compile would trace through functools' cache.
_calls: dict[type, _Call | None] = {}


def patch_diffusion(model: Any) -> PatchReport:
    """Patch a pipeline of diffusers, one of its models, or any module that holds some."""
    if not isinstance(model, nn.Module):
        model = nn.ModuleDict({name: each for name, each in model.components.items() if isinstance(each, nn.Module)})
    parts = list(_fuse(model, ""))
    sum_lookups_in_fp32(model)
    return PatchReport(tuple(part for part in parts if not part.reason), tuple(part for part in parts if part.reason))


def _fuse(module: nn.Module, name: str) -> Iterator[Part]:
    if isinstance(module, PreTrainedModel):
        report = patch(module)
        yield from (replace(part, module=_joined(name, part.module)) for part in (*report.fused, *report.left))
        return
    if isinstance(module, ModelMixin):
        checkpointing.patch_checkpointing(module)
    if hasattr(type(module), "set_processor"):
        reason = _fuse_attention(module) or ""
        yield Part("attention", name, reason)
        if any(each.rope and isinstance(module, each.attention) for each in FUSED_PARTS):
            yield Part("rope", name, reason)
    if norm.is_candidate(module):
        yield Part(norm.KIND, name, norm.fuse(module) or "")
    for kind, change in (item for parts in FUSED_PARTS for item in parts.changes):
        if type(module).forward is kind.forward:
            override_methods(module, change)
    if adapter_layers.patch_adapter(module):
        yield Part("adapter", name)
    for child_name, child in module.named_children():
        yield from _fuse(child, _joined(name, child_name))


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _fuse_attention(module: Any) -> str | None:
    """Returns why not, if the module is left as it was."""
    known = has_overrides(module, _attending) or any(type(module).forward is each.forward for each in _ATTENTIONS)
    if not runs_its_class_forward(module):
        return probing.REPLACED
    if not known:
        return f"the code of {type(module).__name__} is not known to do the same maths"
    if _call_for(module) is None:
        return f"its processor, {type(module.processor).__name__}, is not known to do the same maths"
    if not _is_native(*(getattr(module.processor, name, None) for name in ("_attention_backend", "_parallel_config"))):
        return "it is set to another of diffusers' attention back ends"
    override_methods(module, _attending)
    return None


def _attending(base: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := _call_for(self)) is None:
            return base.forward(self, *args, **kwargs)
        function, keywords = call
        # As in diffusers, a block hands every processor the keywords that any of them may want.
        return function(self.processor, self, *args, **{n: v for n, v in kwargs.items() if n in keywords})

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
    """A copy of a processor's `__call__` whose globals have our ops. None for code that is not known."""
    if not isinstance(function, FunctionType):
        return None
    scope, names = function.__globals__, function.__code__.co_names
    parts = next((each for each in FUSED_PARTS if scope is vars(each.source)), None)
    ours: dict[str, Any]
    if scope is vars(attention_processor) and _OWN_FUNCTION in names:
        ours = {"F": _functional}
    elif parts and _DISPATCHER in names:
        ours = {_DISPATCHER: _attend} | ({"apply_rotary_emb": parts.rope} if parts.rope else {})
    else:
        return None
    return with_globals(function, ours), frozenset(inspect.signature(function).parameters)


def _is_native(backend: Any, parallel_config: Any) -> bool:
    backend = backend or attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]
    return parallel_config is None and backend == attention_dispatch.AttentionBackendName.NATIVE


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """The dispatcher's layout is [batch, length, heads, width]."""
    routing = {name: options.pop(name, None) for name in ("backend", "parallel_config")}
    if not _is_native(**routing):
        return attention_dispatch.dispatch_attention_fn(query, key, value, attn_mask, **routing, **options)
    if attn_mask is not None and attn_mask.shape == key.shape[:2]:
        attn_mask = attn_mask[:, None, None]
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return ops.scaled_dot_product_attention(query, key, value, attn_mask, **options).transpose(1, 2)
