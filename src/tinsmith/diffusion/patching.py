"""`tinsmith.patch` for the models and pipelines of diffusers.

Attention processors stay in place, and run with Tinsmith's ops under the names that they call. So whatever later swaps
a processor, as `fuse_qkv_projections` and `load_ip_adapter` do, gets those ops too.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from diffusers.models import attention_processor
from diffusers.models.modeling_utils import ModelMixin
from torch import nn
from transformers import PreTrainedModel

from tinsmith.diffusion.dispatch import is_native, redirected_methods
from tinsmith.diffusion.families import FUSED_PARTS
from tinsmith.models.patching import Part, PatchReport, checkpointing, norm, patch, probing
from tinsmith.nn import adapter_layers
from tinsmith.nn.embedding_gradient import sum_lookups_in_fp32
from tinsmith.nn.instances import has_overrides, override_methods, runs_its_class_forward

_STORING_SCORES = (attention_processor.AttnProcessor, attention_processor.SlicedAttnProcessor)
_CHANGES = {kind.forward: change for parts in FUSED_PARTS.values() for kind, change in parts.changes.items()}

# By the class of a processor, its subclass with our ops. A dict, because torch.compile would trace through a cache.
_twins: dict[type, Any] = {}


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
    kind: Any = type(module)
    if hasattr(kind, "set_processor") or (hasattr(module, "processor") and kind.__module__.startswith("diffusers.")):
        reason = _fuse_processor(module) or ""
        yield Part("attention", name, reason)
        if type(module.processor).__module__ in FUSED_PARTS:
            yield Part("rope", name, reason)
    elif has_overrides(module, redirected_methods) or _attends(kind):
        override_methods(module, redirected_methods)
        yield Part("attention", name, "" if runs_its_class_forward(module) else probing.REPLACED)
    if norm.is_candidate(module):
        yield Part(norm.KIND, name, norm.fuse(module) or "")
    if change := _CHANGES.get(type(module).forward):
        override_methods(module, change)
    if adapter_layers.patch_adapter(module):
        yield Part("adapter", name)
    for child_name, child in module.named_children():
        yield from _fuse(child, _joined(name, child_name))


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


@functools.cache
def _attends(kind: type) -> bool:
    return bool(redirected_methods(kind))


def _fuse_processor(module: Any) -> str | None:
    """Returns why not, if the module is left as it was."""
    if not runs_its_class_forward(module):
        return probing.REPLACED
    if not (has_overrides(module, _attending) or type(module).forward.__module__.startswith("diffusers.")):
        return f"the code of {type(module).__name__} is not known to do the same maths"
    if _twin_class(module) is None:
        return f"its processor, {type(module.processor).__name__}, is not known to do the same maths"
    if not is_native(*(getattr(module.processor, name, None) for name in ("_attention_backend", "_parallel_config"))):
        return "it is set to another of diffusers' attention back ends"
    override_methods(module, _attending)
    return None


def _attending(base: Any) -> dict[str, Any]:
    """The module's own `forward` runs on a shallow copy, whose processor has our ops."""
    own = base.forward  # which torch.compile could not look up on a class that diffusers has allowed in graphs

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (twin := _twin_class(self)) is None:
            return own(self, *args, **kwargs)
        processor, module = object.__new__(twin), object.__new__(type(self))
        # The module reads the signature of `__call__`, which torch.compile can do only for the original.
        vars(processor).update(vars(self.processor), __call__=self.processor.__call__)
        vars(module).update(vars(self), processor=processor)
        return own(module, *args, **kwargs)

    return {"forward": forward}


def _twin_class(module: Any) -> Any:
    kind = type(module.processor)
    # These differ from the plain processor only in taking the module's own scale, and in ignoring its norms.
    if kind in _STORING_SCORES and module.scale_qk and module.norm_q is None and module.norm_k is None:
        kind = attention_processor.AttnProcessor2_0
    if kind not in _twins:
        _twins[kind] = type(kind.__name__, (kind,), methods) if (methods := redirected_methods(kind)) else None
    return _twins[kind]
