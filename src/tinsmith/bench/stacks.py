"""The libraries that a training step can be made with, and how each prepares its model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

import tinsmith
from tinsmith.bench.models import Workload
from tinsmith.bench.quantized import peer_layer
from tinsmith.models.loading import checkpoint_activations
from tinsmith.models.patching.replaying import replay_layers

RANK = 16
TINSMITH = "tinsmith.optim:AdamW"


@dataclass(frozen=True)
class Stack:
    kernels: str  # the package that the model's come from
    optimizer: str = "torch.optim:AdamW"
    bytes_per_parameter: float = 8  # of bf16 weights, gradients and state
    options: dict[str, Any] = field(default_factory=lambda: {"fused": True})
    in_backward: bool = False
    adapter: str | None = None  # on NF4 weights
    fp32_adapter: bool = False
    backend: str = "auto"
    replay: bool = True
    graphs: bool = True

    @property
    def packages(self) -> list[str]:
        quantizer = ["bitsandbytes"] if self.adapter and self.kernels != "tinsmith" else []
        return [self.kernels, self.optimizer.replace(":", ".").partition(".")[0], *quantizer]

    @property
    def loads_files(self) -> bool:
        """Whether the way that it loads a model is part of what is measured."""
        return self.kernels == "unsloth" or (self.kernels == "tinsmith" and self.adapter is not None)

    @property
    def changes_transformers(self) -> bool:
        """For the whole process."""
        return self.kernels in ("liger_kernel", "unsloth")


FULL = {
    "transformers + torch's AdamW": Stack("transformers"),
    "tinsmith + torch's AdamW": Stack("tinsmith"),
    "tinsmith, 8-bit": Stack("tinsmith", TINSMITH, 6.05, {"state_bits": 8}),
    "tinsmith, 8-bit, in backward": Stack("tinsmith", TINSMITH, 4.05, {"state_bits": 8}, in_backward=True),
    "tinsmith, 4-bit, in backward": Stack("tinsmith", TINSMITH, 3.1, {"state_bits": 4}, in_backward=True),
    "Unsloth + torch's AdamW": Stack("unsloth"),
    "Liger + torch's AdamW": Stack("liger_kernel"),
    "Liger + FlashOptim, in backward": Stack("liger_kernel", "flashoptim:FlashAdamW", 5.1, {}, in_backward=True),
    "Liger + bitsandbytes, 8-bit": Stack("liger_kernel", "bitsandbytes.optim:AdamW8bit", 6.05, {}),
}
_LORA = Stack("tinsmith", TINSMITH, 2, {}, adapter="lora")  # the random model is whole before it is saved
_OURS = {"tinsmith": _LORA, "tinsmith, its own attention kernel": replace(_LORA, backend="native")}
_UNSLOTH = {"Unsloth": Stack("unsloth", bytes_per_parameter=2, adapter="lora", fp32_adapter=True)}
QLORA = {
    **_OURS,
    "tinsmith, that and no graphs, as on a Mac": replace(_LORA, backend="native", graphs=False),
    "tinsmith, not replayed": replace(_LORA, replay=False),
    **_UNSLOTH,
}
ADAPTED = {
    **_OURS,
    **_UNSLOTH,
    "tinsmith, fp32 adapters": replace(_LORA, fp32_adapter=True),
    "tinsmith, LoKr": replace(_LORA, adapter="lokr"),
    "peft + bitsandbytes": Stack("transformers", bytes_per_parameter=2, adapter="lora"),
    "peft + bitsandbytes + Liger": Stack("liger_kernel", bytes_per_parameter=2, adapter="lora"),
}


def prepare(
    stack: Stack, workload: Workload, files: Path | None, device: torch.device, dtype: torch.dtype, checkpoint: bool
) -> Any:
    """The workload's random model, ready to train. `files` is where it is saved, if the stack `loads_files`."""
    if stack.kernels == "unsloth":
        return _with_unsloth(stack, workload, str(files), dtype, checkpoint)
    if stack.kernels == "liger_kernel":
        resolve_name("liger_kernel.transformers:apply_liger_kernel_to_llama")()
    if stack.loads_files:
        model = tinsmith.from_pretrained(str(files), quantize="nf4", dtype=dtype, device=device)
    else:
        model = workload.random_model(device, dtype)
    if checkpoint:
        checkpoint_activations(model)
    if stack.adapter:
        model = _with_adapter(model, stack, workload.adapted)
    if stack.kernels == "tinsmith":
        tinsmith.patch(model, replay=stack.replay)
        if not stack.graphs:
            replay_layers(model, graphs=False)
    return model.train()


def _with_adapter(model: Any, stack: Stack, layers: Sequence[str]) -> Any:
    import peft  # it takes seconds

    dtype = torch.float32 if stack.fp32_adapter else model.dtype
    if stack.kernels != "tinsmith":
        for name, layer in model.model.layers.named_modules():
            if type(layer) is nn.Linear:
                model.model.layers.set_submodule(name, peer_layer(layer.weight.detach()))
        model.is_loaded_in_4bit = True  # which makes peft use its layers for bitsandbytes
    shared: dict[str, Any] = {"r": RANK, "target_modules": list(layers)}
    lora = peft.LoraConfig(lora_alpha=2 * RANK, **shared)
    lokr = peft.LoKrConfig(alpha=2 * RANK, decompose_factor=8, **shared)
    model = peft.get_peft_model(model, lokr if stack.adapter == "lokr" else lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return model


def _with_unsloth(stack: Stack, workload: Workload, folder: str, dtype: torch.dtype, checkpoint: bool) -> Any:
    loader = resolve_name("unsloth:FastLanguageModel")
    recomputing = {"use_gradient_checkpointing": "unsloth" if checkpoint else False}
    method = {"load_in_4bit": bool(stack.adapter), "full_finetuning": not stack.adapter}
    model, _ = loader.from_pretrained(folder, max_seq_length=workload.length, dtype=dtype, **method, **recomputing)
    if stack.adapter:
        targets = list(workload.adapted)
        model = loader.get_peft_model(model, r=RANK, lora_alpha=2 * RANK, target_modules=targets, **recomputing)
    loader.for_training(model, **recomputing)
    return model.train()
