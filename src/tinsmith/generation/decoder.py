"""Running a causal language model one token at a time, over a batch that is padded on the left."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinsmith.data.rows.lengths import padded_size
from tinsmith.generation.cache import capacity_for, is_all_growing, make_cache
from tinsmith.models.patching.balancing import records_routers

# What models and versions of transformers call it. A model makes those of the last two kinds itself.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# All but cuDNN's, which makes a plan for each new length: that takes twice as long as a small model's whole step.
_CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Architecture:
    """What a model's forward pass takes. MPS compiles a graph for each shape, so there `few_shapes` is the default."""

    def __init__(self, model: Any, few_shapes: bool | None = None) -> None:
        self.model = model
        config = model.config.get_text_config()
        self.parameters = set(inspect.signature(model.forward).parameters)
        self.records_routers = records_routers(model, {})
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.parameters), None)
        self.takes_our_cache = self.cache_name in _CACHE_NAMES[:2] and model._supports_default_dynamic_cache()
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        # LongRoPE changes all its angles, those of the cached keys too, once any row is longer than this.
        rope = getattr(config, "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self.rope_switch: int | None = rope.get("original_max_position_embeddings") if is_long else None
        # A recurrence or a convolution may see the padding.
        self.can_pad = (
            self.takes_our_cache
            and "position_ids" in self.parameters
            and is_all_growing(make_cache(model.config, few_shapes=False))
            and not getattr(model, "_is_stateful", False)
        )
        wanted = model.device.type == "mps" if few_shapes is None else few_shapes
        # Those that compile also bear a cache with empty places at its end.
        self.few_shapes = wanted and self.can_pad and model._can_compile_fullgraph

    def can_batch(self, longest: int) -> bool:
        """Whether rows that grow to this length, padding included, each get the logits that they would alone."""
        limits = (self.context_length, self.rope_switch)
        return self.can_pad and all(longest <= limit for limit in limits if limit is not None and limit > 0)


class Decoder:
    def __init__(self, architecture: Architecture, prompts: Sequence[Sequence[int]]) -> None:
        self._architecture = architecture
        self._device = architecture.model.device
        self._rows = [list(prompt) for prompt in prompts]
        self._cache: Any = None
        self._mask: Tensor | None = None  # only if anything is hidden, since attention is quicker without one
        self._positions: Tensor | None = None
        self._width = 0

    def start(self) -> Tensor:
        """[rows, vocab_size] logits for the token after each row."""
        architecture = self._architecture
        lengths = [len(row) for row in self._rows]
        self._width = padded_size(max(lengths)) if architecture.few_shapes else max(lengths)
        if architecture.few_shapes or min(lengths) < self._width:
            padding = torch.tensor([[self._width - length] for length in lengths], device=self._device)
            positions = torch.arange(self._width, device=self._device) - padding
            self._mask, self._positions = positions >= 0, positions.clamp(min=0)
        ours = architecture.takes_our_cache
        self._cache = make_cache(architecture.model.config, few_shapes=architecture.few_shapes) if ours else None
        return self._forward([row[:1] * (self._width - len(row)) + row for row in self._rows])

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """The same, after adding a token to each row."""
        for row, token in zip(self._rows, tokens, strict=True):
            row.append(token)
        if self._cache is None or len(self._rows[0]) - 1 == self._architecture.rope_switch:
            return self.start()
        self._width += 1
        if self._positions is not None:
            self._positions = self._positions[:, -1:] + 1
        return self._forward([[token] for token in tokens])

    def _forward(self, tokens: list[list[int]]) -> Tensor:
        architecture = self._architecture
        offered = {"use_cache": True, "logits_to_keep": 1, architecture.cache_name: self._cache}
        if self._mask is not None:
            offered |= {"attention_mask": self._extended(self._mask), "position_ids": self._positions}
        inputs = {name: value for name, value in offered.items() if name and name in architecture.parameters}
        if architecture.records_routers:  # the balancing loss would hold the whole mask against one token
            inputs["output_router_logits"] = False
        with sdpa_kernel(_CUDA_ATTENTION) if self._device.type == "cuda" else nullcontext():
            output = architecture.model(input_ids=torch.tensor(tokens, device=self._device), **inputs)
        self._cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _extended(self, mask: Tensor) -> Tensor:
        if mask.shape[1] <= self._width:
            self._mask = mask = functional.pad(mask, (0, capacity_for(self._width + 1) - mask.shape[1]))
        mask[:, self._width - 1].fill_(True)
        return mask if self._architecture.few_shapes else mask[:, : self._width]
