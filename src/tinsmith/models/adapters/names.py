"""The names of an adapter's layers, which differ between a multimodal model and the class that has only its text part.

Qwen3.5's text is trained as `model.layers`, and the class in its config.json has `model.language_model.layers`.
"""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tinsmith.models.files.provenance import provenance_of

_TEXT_PART = re.compile(r"(?<![^.])language_model\.")
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter)(?![^.])")
_COPY = re.compile(r"\.(?:modules_to_save|original_module)(?=\.)")
_TOKENS, _UNDER_TOKENS = "token_adapter.trainable_tokens_delta", "token_adapter.base_layer.weight"


def unwrapped(name: str) -> str:
    """Without what peft's layers put into the name of the layer under them."""
    return _WRAPPERS.sub("", name)


def text_name(name: str) -> str:
    """The name in the class that has only the text part."""
    return _TEXT_PART.sub("", name)


def renamer(model: nn.Module) -> Callable[[str], str]:
    """From the name of a layer, or of anything in it, in either class, to the name that it has in this model."""
    layers = {name for name, _ in model.named_modules(remove_duplicate=False)}
    by_short_name = {text_name(name): name for name in layers}

    def rename(name: str) -> str:
        parts = text_name(name).split(".")
        for count in range(len(parts), 0, -1):
            if (found := by_short_name.get(".".join(parts[:count]))) is not None:
                return ".".join([found, *parts[count:]])
        return name

    return rename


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


def as_saved(model: nn.Module, config: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """The adapter that is in this model, named for other programs."""
    provenance = provenance_of(model)
    return for_either_class(provenance and provenance.config, config, tensors)


def for_either_class(base: Any, config: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """`base` is all of the base's configuration.

    peft loads the keys that its model has a place for and passes over the others in silence, so each tensor is there
    under its name in the class that config.json names, and in the one that `AutoModelForCausalLM` gives.
    """
    import transformers  # which `tinsmith.quantize` does without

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
