"""An adapter's tensors, named for a multimodal model or for its text-only class. See `layer_names`."""

import copy
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tinsmith.models.layer_names import renamer, text_name

_COPY = re.compile(r"\.(?:modules_to_save|original_module)(?=\.)")
_TOKENS, _UNDER_TOKENS = "token_adapter.trainable_tokens_delta", "token_adapter.base_layer.weight"


def fit_names(model: nn.Module, config: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """peft's configuration and tensors, named for this model."""
    rename, tensors = renamer(model), _without_copies(tensors)
    renamed = {rename(name): tensor for name, tensor in tensors.items()}
    if renamed.keys() == tensors.keys():
        return config, tensors

    def ending(name: str) -> str:
        """peft matches the ends of names, and this much is the same in both classes."""
        return text_name(name).removeprefix("model.")

    config = copy.copy(config)
    for field in ("target_modules", "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern"):
        match getattr(config, field, None):
            case dict() as named:
                setattr(config, field, {ending(name): value for name, value in named.items()})
            case set() | list() as names if all(isinstance(name, str) for name in names):
                setattr(config, field, sorted(map(ending, names)))
    return config, renamed


def _without_copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """When peft saves resized embeddings, it adds all that is in their wrappers, and ignores that as it loads."""
    kept = {
        name: each for name, each in tensors.items() if not _COPY.search(name) or _COPY.sub("", name) not in tensors
    }
    if (head := kept.get(f"lm_head.{_TOKENS}")) is not None and f"lm_head.{_UNDER_TOKENS}" in kept:
        embedding = [each for name, each in kept.items() if name.endswith(_TOKENS) and each is not head]
        if any(torch.equal(each, head) for each in embedding):  # a tied head shares the embedding's
            del kept[f"lm_head.{_TOKENS}"]
    return kept


def for_either_class(base: Any, config: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """The adapter named for other programs. `base` is all of the base's configuration.

    peft loads the keys that its model has a place for and passes over the others in silence, so each tensor is there
    under its name in the class that config.json names, and in the one that `AutoModelForCausalLM` gives.
    """
    if type(base) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return config, tensors
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(base)]
    published = getattr(transformers, next(iter(base.architectures or ()), ""), causal)
    if causal.config_class is type(base) or published.config_class is not type(base):
        return config, tensors
    both: dict[str, Tensor] = {}
    for model_class, its_config in ((causal, base.get_text_config()), (published, base)):
        with torch.device("meta"):
            config, named = fit_names(model_class._from_config(copy.deepcopy(its_config)), config, tensors)
        both |= {name: tensor.clone() for name, tensor in named.items()}
    return config, both
