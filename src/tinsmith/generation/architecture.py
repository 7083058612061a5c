"""How a causal language model of transformers is called with a cache."""

import inspect
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinsmith.generation.cache import growing_layers, make_cache
from tinsmith.models.patching.balancing import records_routers

# What models and versions of transformers call it. A model makes those of the last two kinds itself.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# All but cuDNN's, which makes a plan for each new length: that takes twice as long as a small model's whole step.
_CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Architecture:
    """What a model's forward pass takes. MPS compiles a graph for each shape, so there `few_shapes` is the default."""

    def __init__(self, model: Any, few_shapes: bool | None = None) -> None:
        self.model = model
        self.device = model.device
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
        self.few_shapes = False
        # A recurrence or a convolution may see the padding.
        self.can_pad = (
            (cache := self.new_cache()) is not None
            and "position_ids" in self.parameters
            and growing_layers(cache) == cache.layers
            and not getattr(model, "_is_stateful", False)
        )
        wanted = self.device.type == "mps" if few_shapes is None else few_shapes
        # Those that compile also bear a cache with empty places at its end.
        self.few_shapes = wanted and self.can_pad and model._can_compile_fullgraph

    def can_batch(self, longest: int) -> bool:
        """Whether rows that grow to this length, padding included, each get the logits that they would alone."""
        limits = (self.context_length, self.rope_switch)
        return self.can_pad and all(longest <= limit for limit in limits if limit is not None and limit > 0)

    def new_cache(self) -> Any:
        """None for a model that makes its own, or has none."""
        return make_cache(self.model.config, few_shapes=self.few_shapes) if self.takes_our_cache else None

    def forward(
        self, tokens: Tensor, cache: Any, mask: Tensor | None, positions: Tensor | None, **more: Tensor
    ) -> tuple[Tensor, Any]:
        """[rows, vocab_size] logits for the token after each row, and the cache."""
        offered = {"attention_mask": mask, "position_ids": positions, self.cache_name: cache}
        offered |= {"use_cache": True, "logits_to_keep": 1}
        inputs = {name: each for name, each in offered.items() if name and name in self.parameters and each is not None}
        if self.records_routers:  # the balancing loss would hold the whole mask against one token
            inputs["output_router_logits"] = False
        with sdpa_kernel(_CUDA_ATTENTION) if self.device.type == "cuda" else nullcontext():
            output = self.model(input_ids=tokens, **inputs | more)
        return output.logits[:, -1], next((output[name] for name in _CACHE_NAMES if name in output), None)
