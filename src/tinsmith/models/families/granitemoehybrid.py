"""Granite 4. mlx-lm splits its MLPs in two, so an adapter's layers are not all there."""

from typing import Any

import torch

from tinsmith.models.families.spec import Family, Keys, Mlx

_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def _changed_keys(config: Any) -> Keys:
    return {
        "layer_types": [_LAYER_TYPES.get(kind, kind) for kind in config.layer_types],
        "intermediate_size": config.intermediate_size if config.num_local_experts else config.shared_intermediate_size,
        # Left alone, mlx-lm would clamp Mamba's time steps, which transformers does not. JSON has no infinity.
        "time_step_limit": [min(each, torch.finfo(torch.float32).max) for each in config.time_step_limit],
        "tie_word_embeddings": config.tie_word_embeddings,
    }


MLX = Mlx(reads_rope_parameters=True, scales_rope=False, changed_keys=_changed_keys, takes_adapters=False)
FAMILY = Family(("granitemoehybrid",), mlx=MLX)
