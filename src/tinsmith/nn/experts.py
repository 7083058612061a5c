"""Runs the experts of a transformers model on Tinsmith's ops, whether they are quantized or have adapters or not.

transformers keeps a layer's experts in one module, with a 3-D stack for each projection and flags for their layout.
It is known by those, so transformers is not imported.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from tinsmith.nn.checkpoint import is_under_checkpoint
from tinsmith.nn.instances import runs_its_class_forward
from tinsmith.ops.experts import (
    ExpertWeight,
    Gate,
    Routing,
    combine,
    combined_matmul,
    expert_glu,
    expert_matmul,
    sort_pairs,
)

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
# After a stack's name: the buffer of its bytes if it is quantized, and their layout.
BYTES, LAYOUT = "_quantized", "_layout"

_FLAGS = ("has_gate", "has_bias", "is_transposed")
_INTERFACE = "transformers.integrations.moe"


class ExpertAdapter(NamedTuple):
    """LoRA on one stack: each expert's output gains `scale * x @ (lora_b @ lora_a).T`."""

    stack: str
    lora_a: Tensor  # [experts, rank, in]
    lora_b: Tensor  # [experts, out, rank]
    scale: float


def is_experts(module: nn.Module) -> bool:
    """Whether it is such a module."""
    attributes = vars(module)
    return all(flag in attributes for flag in _FLAGS) and all(
        name in module._parameters for name in stack_names(module)
    )


def stack_names(experts: Any) -> tuple[str, str]:
    """Of the first projection, and of the second."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def follows_its_flags(experts: nn.Module) -> bool:
    """Whether transformers itself may run it by those alone, or Tinsmith does. A subclass may compute anything."""
    scope = getattr(type(experts).forward, "__globals__", {})
    return scope.get("__name__") in (_INTERFACE, __name__) and runs_its_class_forward(experts)


def is_on_kernels(experts: Any) -> bool:
    """Whether a call now would take Tinsmith's ops. Experts that are split over devices stay with transformers."""
    is_ours = getattr(type(experts), "_tinsmith_runs_experts", False)
    return is_ours and not hasattr(experts._parameters.get("down_proj"), "device_mesh")


@dataclass(frozen=True)
class OnKernels:
    """For `override_methods`. Without a `gate`, the module's own activation runs between Tinsmith's matmuls."""

    gate: Gate | None = None

    def __call__(self, base: Any) -> dict[str, Any]:
        gate = self.gate

        def forward(
            self: Any,
            hidden_states: Tensor,
            top_k_index: Tensor,
            top_k_weights: Tensor,
            adapters: Sequence[ExpertAdapter] = (),
        ) -> Any:
            if not is_on_kernels(self):
                return base.forward(self, hidden_states, top_k_index, top_k_weights)
            return _run(self, hidden_states, top_k_index, top_k_weights, gate, adapters)

        return {"forward": forward, "_tinsmith_runs_experts": True}


def _run(
    experts: Any, x: Tensor, indices: Tensor, weights: Tensor, gate: Gate | None, adapters: Sequence[ExpertAdapter]
) -> Tensor:
    first, second = stack_names(experts)
    routing = sort_pairs(indices, experts.num_experts)
    rows = _project(experts, first, x, routing, adapters)
    if gate is not None:
        rows = expert_glu(rows, gate)
    else:
        activation = experts._apply_gate if experts.has_gate else experts.act_fn
        rows = activation(rows.flatten(0, 1)).unflatten(0, indices.shape)
    is_normed = vars(experts).get("has_post_expert_norm")
    is_bare = not (is_normed or experts.has_bias or any(each.stack == second for each in adapters))
    if is_bare and is_under_checkpoint() and not (weight := _weight(experts, second)).stored.requires_grad:
        output = combined_matmul(_narrowed(rows, weight), routing, weight, weights)
    else:
        rows = _project(experts, second, rows, routing, adapters)
        if is_normed:
            rows = experts._apply_post_expert_norm(rows.flatten(0, 1), indices.flatten()).unflatten(0, indices.shape)
        output = combine(rows, weights)
    return output if output.dtype == x.dtype else output.to(x.dtype)


def _weight(experts: Any, name: str) -> ExpertWeight:
    if (quantized := experts._buffers.get(name + BYTES)) is not None:
        return ExpertWeight.quantized(quantized, getattr(experts, name + LAYOUT), experts.num_experts)
    return ExpertWeight.plain(getattr(experts, name), transposed=not experts.is_transposed)


def _narrowed(x: Tensor, weight: ExpertWeight) -> Tensor:
    """As transformers does, and not a wider copy of every expert."""
    is_wider = weight.stored.is_floating_point() and x.element_size() > weight.stored.element_size()
    return x.to(weight.stored.dtype) if is_wider else x


def _project(experts: Any, name: str, x: Tensor, routing: Routing, adapters: Sequence[ExpertAdapter]) -> Tensor:
    weight = _weight(experts, name)
    x = _narrowed(x, weight)
    output = weight.matmul(x, routing, getattr(experts, f"{name}_bias") if experts.has_bias else None)
    for adapter in adapters:
        if adapter.stack == name:
            hidden = expert_matmul(x, routing, adapter.lora_a) * adapter.scale
            output += expert_matmul(hidden, routing, adapter.lora_b)
    return output
