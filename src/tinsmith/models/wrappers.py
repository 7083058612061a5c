"""Multimodal models, held for their text. They keep their class and their names, and their towers stay on disk."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

# Text never passes through these models' towers, and each token sees only those before it. Neither holds for all
# multimodal models: Gemma 3n embeds text with its towers' tables too, and PaliGemma's prompt sees ahead.
_TYPES = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
)
# For these, transformers has a class with the text alone that reads the same files.
_WITH_TEXT_CLASS = ("qwen3_5", "qwen3_5_moe")
# Matches the whole name of a tower, and of anything in one. peft takes it as `exclude_modules`.
_OF_SIGHT = "visual|vision_tower|vision_model|embed_vision|multi_modal_projector|connector"
IN_A_TOWER = rf"(.*\.)?({_OF_SIGHT}|audio_tower|embed_audio)(\..*)?"
_TOWER = re.compile(IN_A_TOWER)


def is_wrapper(config: PreTrainedConfig) -> bool:
    """Whether it is a multimodal model that `language_class` can build without its towers."""
    return config.model_type in _TYPES


def language_class(config: PreTrainedConfig, *, towers: bool) -> Any:
    """What builds the model that predicts this one's next token, through `from_config`."""
    if not is_wrapper(config):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if towers else _WithoutTowers


def concrete_class(config: PreTrainedConfig) -> Any:
    """The class of transformers that such a model is an instance of."""
    causal, multimodal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return (multimodal if is_wrapper(config) else causal)[type(config)]


def names_a_tower(names: Iterable[str]) -> bool:
    """Whether any of these layers or tensors is in a tower."""
    return any(map(_TOWER.fullmatch, names))


def has_sight(config: PreTrainedConfig) -> bool:
    """Whether it has a vision tower, and its text model is held without that."""
    is_apart = is_wrapper(config) or config.model_type in _WITH_TEXT_CLASS
    return is_apart and getattr(config, "vision_config", None) is not None


def is_of_sight(name: str) -> bool:
    """Whether pictures pass through this layer or tensor on their way to the text model."""
    return bool(re.search(rf"(^|\.)({_OF_SIGHT})(\.|$)", name))


def leaves_towers(model_class: Any) -> bool:
    return model_class is _WithoutTowers


def has_left_out_towers(model: nn.Module) -> bool:
    return hasattr(type(model), "_tinsmith_whole_class")


class _WithoutTowers:
    @staticmethod
    def from_config(config: PreTrainedConfig, **options: Any) -> Any:
        return _without_towers(concrete_class(config))._from_config(config, **options)


@functools.cache
def _without_towers(whole: Any) -> Any:
    """A subclass, since loading builds the model again from its type. It does so on the meta device."""

    def __init__(self: Any, config: PreTrainedConfig) -> None:
        whole.__init__(self, config)
        for name in [name for name, _ in self.base_model.named_children() if _TOWER.fullmatch(name)]:
            setattr(self.base_model, name, None)

    # transformers finds its rules for a model's keys by these names.
    names = {name: getattr(whole, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(whole)(whole.__name__, (whole,), names | {"__init__": __init__, "_tinsmith_whole_class": whole})
