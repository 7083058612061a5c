"""Loading, running and saving transformers' causal language models. Only safetensors are read, and no remote code."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from tinsmith.errors import UsageError
from tinsmith.messages import first_line
from tinsmith.models.adapters.folder import SavedAdapter, check_base, find_adapter
from tinsmith.models.adapters.resizing import borrow_resized, follow_vocab_size
from tinsmith.models.files.hub import fetch_first, only_the_cache_answers
from tinsmith.models.files.provenance import Provenance, identify, remember
from tinsmith.models.files.shards import write_shards
from tinsmith.models.files.small_files import SmallFiles, with_older_rope_keys, write_json
from tinsmith.models.files.small_files import stopping_config as stopping_config
from tinsmith.models.files.stored_weights import StoredWeights, open_weights
from tinsmith.models.files.trained_weights import Origin, trained_tensors
from tinsmith.models.streaming import empty_model, quantizable_weights, stream_model
from tinsmith.nn import quantization

_SHARD_SIZE = "1GB"  # a shard is copied to the host whole
_ORIGIN = "_tinsmith_origin"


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
    hub: dict[str, Any] = field(default_factory=dict)  # options of the Hub's client, for the base's files

    @property
    def base(self) -> str | None:
        """The model under the adapter, if `location` is an adapter's folder."""
        return None if self.adapter is None else self.adapter.base

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def check_token(self, largest: int) -> None:
        """MPS does not check an embedding's indices."""
        if largest >= self.vocab_size:
            raise UsageError(
                f"the tokenizer of {self.location} gives token {largest}, but the model has only "
                f"{self.vocab_size} embeddings; use the model's own tokenizer, or resize its embeddings"
            )


def silence_logging() -> None:
    """Keep transformers' progress bars and advice out of a command's own output."""
    transformers.logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()


def open_model(location: str, base: str | None = None) -> ModelFiles:
    """Read the configuration and the tokenizer from a folder or the Hub. What an adapter lacks is its base model's.

    `base` is another model for the adapter in `location` than the one that it names.
    """
    adapter = find_adapter(location, base)
    base = location if adapter is None else adapter.base
    config, cached_only, hub = open_base_config(base, adapter)
    check_trainable(base, config)
    if adapter is not None:
        follow_vocab_size(config, adapter, transformers.AutoModelForCausalLM)

    def owner_of(name: str) -> str:
        return location if (Path(location) / name).is_file() else base

    with loading(location):
        tokenizer = open_tokenizer(owner_of("tokenizer_config.json"), config, cached_only=cached_only, **hub)
        generation = open_generation_config(owner_of(GENERATION_CONFIG_NAME), cached_only=cached_only, **hub)
    # Where the files are missing, transformers builds a tokenizer with no words rather than fail.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"{location} has no tokenizer; save the model's tokenizer into the same folder")
    stop_ids = stop_ids_of(config, generation)
    return ModelFiles(location, cached_only, config, tokenizer, stop_ids, adapter, generation, hub)


def open_tokenizer(location: str, config: PreTrainedConfig, *, cached_only: bool, **hub: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        location, config=config, trust_remote_code=False, local_files_only=cached_only, **hub
    )


def stop_ids_of(config: PreTrainedConfig, generation: GenerationConfig | None = None) -> list[int]:
    stops = (generation and generation.eos_token_id) or getattr(config.get_text_config(), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def open_config(location: str, **hub: Any) -> tuple[PreTrainedConfig, bool]:
    """The configuration, and whether only the Hub's cache is to be asked for the other files."""
    with loading(location):
        cached_only = only_the_cache_answers(location, **hub)
        config = transformers.AutoConfig.from_pretrained(
            location, trust_remote_code=False, local_files_only=cached_only, **hub
        )
    return config, cached_only


def open_base_config(
    base: str, adapter: SavedAdapter | None, **hub: Any
) -> tuple[PreTrainedConfig, bool, dict[str, Any]]:
    """The same at the revision that the adapter was trained on, and the options that fetch the other files from it."""
    if adapter is not None and adapter.revision and not hub.get("revision"):
        pinned = hub | {"revision": adapter.revision}
        try:
            return *open_config(base, **pinned), pinned
        except ModelUnavailableError:
            if adapter.fingerprint is None:  # with one, the latest revision will do if it has the same weights
                raise
    return *open_config(base, **hub), hub


def open_generation_config(location: str, *, cached_only: bool, **hub: Any) -> GenerationConfig | None:
    with suppress(OSError):  # the file is optional
        return GenerationConfig.from_pretrained(location, local_files_only=cached_only, **hub)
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
        raise UsageError(f"{location} holds quantized weights; give --model the 16- or 32-bit original")


def load_weights(
    files: ModelFiles, dtype: torch.dtype, device: torch.device, quantize: str | None = None, *, trainable: bool = False
) -> PreTrainedModel:
    """The model, in evaluation mode, with its adapter if it has one. A `trainable` one can be saved by `save_model`.

    A `quantize` of None is what the adapter was trained on. For the meta device no weights are read.
    """
    base, adapter = files.base or files.location, files.adapter
    with loading(files.location):
        empty = empty_model(transformers.AutoModelForCausalLM, files.config, dtype)
    model: PreTrainedModel
    if device.type == "meta":
        scheme = quantize or (adapter.quantize if adapter else "none")
        model = empty.eval() if scheme == "none" else quantization.quantize(empty.eval(), scheme)
        _add_saved_adapter(model, adapter, trainable=trainable)
    else:
        stored = stored_weights(files)
        provenance = identify(base, stored, files.config) if trainable or (adapter and adapter.fingerprint) else None
        model = fill_model(empty, stored, base, provenance, adapter, device, quantize, trainable=trainable)
        if trainable:
            scheme, only = quantization_of(adapter, quantize)
            packed = set(quantizable_weights(empty, scheme, base, only))
            vars(model)[_ORIGIN] = Origin.of(empty, stored, small_files(files), packed, scheme)
    if files.generation_config is not None:
        model.generation_config = copy.deepcopy(files.generation_config)
    return model


def fill_model(
    empty: PreTrainedModel,
    stored: StoredWeights,
    base: str,
    provenance: Provenance | None,
    adapter: SavedAdapter | None,
    device: torch.device,
    quantize: str | None,
    *,
    trainable: bool = False,
) -> PreTrainedModel:
    """`load_weights` for a model of any kind. `base` names the stored weights."""
    if adapter is not None:
        if provenance is not None:
            check_base(adapter, provenance.fingerprint)
        borrow_resized(stored, empty, adapter)
    scheme, only = quantization_of(adapter, quantize)
    # Another dtype would give other codes than the adapter learnt. Further training records its own.
    quantized_from = None if adapter is None or trainable else adapter.dtype
    model = stream_model(empty, stored, device, scheme, base, quantized_from, only)
    if provenance is not None:
        remember(model, provenance)
    _add_saved_adapter(model, adapter, trainable=trainable)
    return model


def quantization_of(adapter: SavedAdapter | None, asked: str | None) -> tuple[str, tuple[str, ...] | None]:
    """The scheme, and the weights that it is for; None is all that can be packed."""
    if adapter is not None and asked in (None, adapter.quantize):
        return adapter.quantize, adapter.quantized
    return asked or "none", None


def _add_saved_adapter(model: PreTrainedModel, adapter: SavedAdapter | None, *, trainable: bool) -> None:
    if adapter is not None:
        from tinsmith.models.adapters.injection import load_adapter  # peft takes seconds to import

        load_adapter(model, adapter, trainable=trainable)


def stored_weights(files: ModelFiles) -> StoredWeights:
    """Those of the model, or of the one under the adapter."""
    with loading(base := files.base or files.location):
        return open_weights(base, files.config, cached_only=files.cached_only, **files.hub)


def small_files(files: ModelFiles) -> SmallFiles:
    """Likewise."""
    base = files.base or files.location

    def fetch(name: str) -> Path | None:
        if not files.cached_only:
            return fetch_first(base, [name], cached_only=False, **files.hub)
        # A run must not wait for a Hub that fails, over files that most models do not have.
        found = huggingface_hub.try_to_load_from_cache(base, name, revision=files.hub.get("revision"))
        return Path(found) if isinstance(found, str) else None

    with loading(base):
        return SmallFiles(fetch)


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
    """Write the model's base with the trained tensors in it, set to stop generating where training taught it to.

    A model that has no base is written as transformers does, with `tensors` in place of its state if they are given.
    """
    folder.mkdir(parents=True, exist_ok=True)
    origin: Origin | None = vars(model).get(_ORIGIN)
    model.generation_config = stopping_config(model.generation_config, tokenizer, stop_ids)
    if origin is not None:
        size = sum(parameter.nbytes for parameter in model.parameters())
        write_shards(folder, trained_tensors(model, origin), size)
        origin.small_files.write(folder, origin.small_files.config_for(model.config), tokenizer)
        model.generation_config.save_pretrained(folder)
        return
    try:
        model.save_pretrained(folder, state_dict=tensors, max_shard_size=_SHARD_SIZE)
    except SafetensorError as error:  # a full disk, for one
        raise OSError(str(error)) from error
    write_json(folder / CONFIG_NAME, with_older_rope_keys(json.loads((folder / CONFIG_NAME).read_bytes())))
    tokenizer.save_pretrained(folder)
