"""Loading, running and saving transformers' causal language models. Only safetensors are read, and no remote code."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from tinsmith.errors import UsageError
from tinsmith.integrations.adapter_folder import SavedAdapter, find_adapter
from tinsmith.integrations.downloads import only_the_cache_answers
from tinsmith.integrations.messages import first_line
from tinsmith.integrations.stored_weights import StoredWeights, open_weights
from tinsmith.integrations.streaming import empty_model, stream_model
from tinsmith.nn import quantization

_SHARD_SIZE = "1GB"  # a shard is copied to the host whole


class ModelUnavailableError(UsageError):
    """A model's files could not be found, fetched or read."""


@dataclass(frozen=True)
class ModelFiles:
    """The small files of a model: enough to check the settings and encode the data before the weights are read."""

    location: str
    cached_only: bool
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    adapter: SavedAdapter | None = None
    generation_config: GenerationConfig | None = None

    @property
    def base(self) -> str | None:
        """The model under the adapter, if `location` is an adapter's folder."""
        return None if self.adapter is None else self.adapter.base

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def check_token(self, largest: int) -> None:
        """MPS does not check an embedding's indices."""
        if largest >= self.vocabulary_size:
            raise UsageError(
                f"the tokenizer of {self.location} gives token {largest}, but the model has only "
                f"{self.vocabulary_size} embeddings; use the model's own tokenizer, or resize its embeddings"
            )


def quieten() -> None:
    """Keep transformers' progress bars and advice out of a command's own output."""
    transformers.logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()


def open_model(location: str) -> ModelFiles:
    """Read the configuration and the tokenizer from a folder or the Hub. What an adapter lacks is its base model's."""
    adapter = find_adapter(location)
    base = location if adapter is None else adapter.base
    config, cached_only = open_config(base)
    check_trainable(base, config)

    def owner_of(name: str) -> str:
        return location if (Path(location) / name).is_file() else base

    with loading(location):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            owner_of("tokenizer_config.json"), config=config, trust_remote_code=False, local_files_only=cached_only
        )
        generation = open_generation_config(owner_of(GENERATION_CONFIG_NAME), cached_only=cached_only)
    # Where the files are missing, transformers builds a tokenizer with no words rather than fail.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"{location} has no tokenizer; save the model's tokenizer into the same folder")
    return ModelFiles(location, cached_only, config, tokenizer, stop_ids_of(config, generation), adapter, generation)


def stop_ids_of(config: PreTrainedConfig, generation: GenerationConfig | None = None) -> list[int]:
    stops = (generation and generation.eos_token_id) or getattr(config.get_text_config(), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def open_config(location: str) -> tuple[PreTrainedConfig, bool]:
    """The configuration, and whether only the Hub's cache is to be asked for the other files."""
    with loading(location):
        cached_only = only_the_cache_answers(location)
        config = transformers.AutoConfig.from_pretrained(
            location, trust_remote_code=False, local_files_only=cached_only
        )
    return config, cached_only


def open_generation_config(location: str, *, cached_only: bool) -> GenerationConfig | None:
    with suppress(OSError):  # the file is optional
        return GenerationConfig.from_pretrained(location, local_files_only=cached_only)
    return None


def check_trainable(location: str, config: PreTrainedConfig) -> None:
    # BERT and its kin load as "causal" models, yet see the tokens that they are asked to predict.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or sees_ahead:
        raise UsageError(
            f"{location} is a {config.model_type} model, not a causal language model; "
            "give --model one such as Llama, Qwen or GPT-2"
        )
    refuse_foreign_quantization(location, config)


def refuse_foreign_quantization(location: str, config: PreTrainedConfig) -> None:
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{location} holds quantised weights; give --model the 16- or 32-bit original")


def load_weights(
    files: ModelFiles, dtype: torch.dtype, device: torch.device, quantize: str | None = None, *, trainable: bool = False
) -> PreTrainedModel:
    """The model, in evaluation mode, with its adapter if it has one; `trainable` is about that.

    A `quantize` of None is what the adapter was trained on. For the meta device no weights are read.
    """
    with loading(files.location):
        empty = empty_model(transformers.AutoModelForCausalLM, files.config, dtype)
    model = fill_model(empty, files.location, files.adapter, files.cached_only, device, quantize, trainable=trainable)
    if files.generation_config is not None:
        model.generation_config = copy.deepcopy(files.generation_config)
    return model


def fill_model(
    empty: PreTrainedModel,
    location: str,
    adapter: SavedAdapter | None,
    cached_only: bool,
    device: torch.device,
    quantize: str | None,
    *,
    trainable: bool = False,
) -> PreTrainedModel:
    """`load_weights` for a model of any kind."""
    base, recorded = (location, "none") if adapter is None else (adapter.base, adapter.quantize)
    scheme = quantize or recorded
    model: PreTrainedModel
    if device.type == "meta":
        model = empty.eval() if scheme == "none" else quantization.quantize(empty.eval(), scheme)
    else:
        with loading(base):
            stored = open_weights(base, empty.config, cached_only=cached_only)
        # Another dtype would give other codes than the adapter learnt. Further training records its own.
        packed_from = None if adapter is None or trainable else adapter.dtype
        model = stream_model(empty, stored, device, scheme, base, packed_from)
    if adapter is not None:
        from tinsmith.integrations.adapters import load_adapter  # peft takes seconds to import

        load_adapter(model, adapter, trainable=trainable)
    return model


def stored_weights(files: ModelFiles) -> StoredWeights:
    """Those of the model, or of the one under the adapter."""
    with loading(base := files.base or files.location):
        return open_weights(base, files.config, cached_only=files.cached_only)


@contextmanager
def loading(location: str) -> Iterator[None]:
    """Whatever fails in here is told as a fault of the model's files, with its remedy."""
    try:
        yield
    except MemoryError:
        raise
    # The libraries share no base class: a damaged tokenizer file raises a bare Exception.
    except Exception as error:
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            advice = "It needs code of its own, which Tinsmith never runs; choose a model that transformers knows"
        elif "safetensors" in cause and "file named" in cause:
            cause = "it has no model.safetensors"
            advice = "Tinsmith never loads pickles (.bin, .pt); load it once yourself and call save_pretrained"
        elif "does not recognize this architecture" in str(error):
            advice = "Upgrade transformers, which may know it by now"
        elif Path(location).is_dir():
            advice = "Give --model a folder that save_pretrained wrote, with config.json, weights and tokenizer"
        else:
            advice = "Check the name and the network (a gated model needs `hf auth login`), or give --model a folder"
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                advice += "; HF_HUB_OFFLINE is set, so only the cache was searched"
            if "/" in location and (path := Path(location)).parent.is_dir():
                advice += f"; the folder {path.parent} has no {path.name}"
        raise ModelUnavailableError(f"cannot load the model {location}: {cause}. {advice}") from error


def checkpoint_activations(model: Any) -> None:
    """Keep only each layer's input, and run the layer again in the backward pass."""
    # Later versions of transformers have renamed the method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: list[int],
    folder: Path,
    tensors: dict[str, torch.Tensor] | None = None,
) -> None:
    """Write what plain transformers needs to load the model, and to stop generating where training taught it to."""
    model.generation_config = stopping_config(model.generation_config, tokenizer, stop_ids)
    try:
        model.save_pretrained(folder, state_dict=tensors, max_shard_size=_SHARD_SIZE)
    except SafetensorError as error:  # a full disk, for one
        raise OSError(str(error)) from error
    tokenizer.save_pretrained(folder)


def stopping_config(
    config: GenerationConfig, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]
) -> GenerationConfig:
    """A copy that can be saved, and that stops at these tokens."""
    config = copy.deepcopy(config)
    try:
        config.validate(strict=True)
    except ValueError:
        # Some published models carry sampling settings that transformers loads but refuses to save.
        config = GenerationConfig(bos_token_id=tokenizer.bos_token_id)
    if stop_ids:
        config.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids
        if config.pad_token_id is None:
            config.pad_token_id = stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return config
