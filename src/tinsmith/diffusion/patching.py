"""`tinsmith.patch` for the models and pipelines of diffusers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.modeling_utils import ModelMixin
from diffusers.models.transformers.transformer_flux import FluxPosEmbed
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinsmith import ops
from tinsmith.diffusion import attention
from tinsmith.models.patching import checkpointing, patch
from tinsmith.models.patching.norm import is_norm
from tinsmith.models.patching.recognition import unknown
from tinsmith.models.patching.report import Part, PatchReport
from tinsmith.nn import adapter_layers
from tinsmith.nn.instances import has_overrides, override_methods, runs_its_class_forward


def patch_diffusion(model: Any) -> PatchReport:
    """`model` is a pipeline, one of its models, or any module that holds some."""
    if not isinstance(model, nn.Module):
        model = nn.ModuleDict({name: each for name, each in model.components.items() if isinstance(each, nn.Module)})
    parts = list(_fuse(model, ""))
    return PatchReport(tuple(part for part in parts if not part.reason), tuple(part for part in parts if part.reason))


def _fuse(module: nn.Module, name: str) -> Iterator[Part]:
    if isinstance(module, PreTrainedModel):
        report = patch(module)
        yield from (replace(part, module=_joined(name, part.module)) for part in (*report.fused, *report.left))
        return
    if isinstance(module, ModelMixin):
        checkpointing.patch_checkpointing(module)
    if attention.is_attention(module):
        reason = attention.fuse_attention(module) or ""
        yield Part("attention", name, reason)
        if attention.is_flux_attention(module):
            yield Part("rope", name, reason)
    if is_norm(module):
        yield Part("rms_norm", name, _fuse_norm(module) or "")
    if type(module).forward is FluxPosEmbed.forward:
        override_methods(module, _narrow_angles)
    if adapter_layers.patch_adapter(module):
        yield Part("adapter", name)
    for child_name, child in module.named_children():
        yield from _fuse(child, _joined(name, child_name))


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _fuse_norm(module: nn.Module) -> str | None:
    known = has_overrides(module, _normalising) or type(module).forward is nn.RMSNorm.forward
    if not (known and runs_its_class_forward(module)):
        return unknown(module)
    if not isinstance(module.weight, Tensor) or module.weight.dim() != 1:
        return "its weight is not a vector"
    override_methods(module, _normalising)
    return None


def _normalising(base: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        output: Tensor = base.forward(self, x) if self.eps is None else ops.rms_norm(x, self.weight, self.eps)
        return output

    return {"forward": forward}


def _narrow_angles(_: type) -> dict[str, Any]:
    """diffusers takes float64 wherever there is one. fp32 is within 1e-4 radians of that, and the same everywhere."""

    def forward(self: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
        columns: Any = ids.float().unbind(1)  # diffusers takes tensors, though its annotation leaves them out
        axes = [
            get_1d_rotary_pos_embed(width, positions, self.theta, use_real=True, freqs_dtype=torch.float32)
            for width, positions in zip(self.axes_dim, columns, strict=False)
        ]
        return torch.cat([cos for cos, _ in axes], -1), torch.cat([sin for _, sin in axes], -1)

    return {"forward": forward}
