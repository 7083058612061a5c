"""Opens a model in a folder or on the Hub: all but its weights, so that a mistake is found before they are read."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import first_line
from tinsmith.models import wrappers
from tinsmith.models.adapters.folder import WEIGHTS, SavedAdapter, find_adapter, quantization_of
from tinsmith.models.adapters.resizing import follow_vocab_size
from tinsmith.models.files.configs import plain_config
from tinsmith.models.files.formats.published import Published
from tinsmith.models.files.hub import Repository
from tinsmith.models.files.small_files import SmallFiles
from tinsmith.models.files.stored_weights import StoredWeights, open_weights
from tinsmith.models.layer_names import EVERY_LINEAR_LAYER
from tinsmith.nn.quantization import routers_of


class ModelUnavailableError(UsageError):
    """A model's files could not be found, fetched or read."""


@dataclass(frozen=True)
class ModelSource:
    """All that `load_weights` needs to know of a model of any kind."""

    location: str
    repository: Repository  # has the weights: for an adapter, those of its base
    config: PreTrainedConfig
    model_class: Any
    adapter: SavedAdapter | None
    generation_config: GenerationConfig | None
    published: Published = field(default_factory=Published, kw_only=True)  # the format of the repository's files
    # False for a run that began when only linear layers were quantized, and that must go on over the same weights.
    quantizes_experts: bool = field(default=True, kw_only=True)
    trained: tuple[str, ...] = field(default=(), kw_only=True)  # the tensors in the checkpoint of a run that is resumed
    # For a base that is compared with an adapter: the dtype in which that one's weights were quantized.
    quantized_from: torch.dtype | None = field(default=None, kw_only=True)

    @property
    def base(self) -> str | None:
        """The model under the adapter, if `location` is an adapter's folder."""
        return None if self.adapter is None else self.adapter.base

    @property
    def holds_towers(self) -> bool:
        """Whether a multimodal model is built with them, as it is for an adapter that changes them."""
        return wrappers.is_wrapper(self.config) and not wrappers.leaves_towers(self.model_class)

    @property
    def trained_scheme(self) -> str | None:
        """That of the weights under the adapter, if its record says. Other trainers write none."""
        adapter = self.adapter
        return adapter.quantize if adapter and (adapter.dtype or adapter.quantize != "none") else None

    def stored_weights(self) -> StoredWeights:
        with explaining_failures(self.repository.name):
            return open_weights(self.repository, self.config, self.published)

    def small_files(self) -> SmallFiles:
        with explaining_failures(self.repository.name):
            return SmallFiles(self.repository.fetch_optional, self.published)

    def scheme(self, asked: str | None) -> str:
        """How frozen weights are held: as asked, or as the adapter was trained, or else as keeps the files' values."""
        return asked or self.trained_scheme or self.published.scheme

    def quantization(self, empty: nn.Module, asked: str | None) -> tuple[str, tuple[str, ...] | None]:
        """That scheme, and the names of the `empty` model's weights that it is for. None is all that can be."""
        if asked is None and self.trained_scheme is None and self.published.library:
            routers = tuple(f"{name}." for name in routers_of(empty))
            names = self.published.not_skipped(dict(empty.named_parameters()))
            return self.published.scheme, tuple(name for name in names if not name.startswith(routers))
        scheme, only = quantization_of(self.adapter, asked)
        return scheme, EVERY_LINEAR_LAYER if only is None and not self.quantizes_experts else only

    def describe_format(self, scheme: str) -> list[str]:
        """Notes on what becomes of another library's checkpoint, if it is held in `scheme`."""
        name, published, notes = self.repository.name, self.published, []
        if published.library and scheme == "none":
            notes.append(f"{name} is quantized as {published}, and its weights are dequantized as they are read")
        elif published.library:
            notes.append(f"{name} is quantized as {published}, and its weights are converted to {scheme}")
            if published.bits <= 4 and published.scheme == "int8":
                notes[-1] += (
                    ", which rounds them a second time"
                    if scheme == "nf4"
                    else f"; {Setting('quantize', 'nf4')} would halve their memory, and round them a second time"
                )
        if published.text_type is not None:
            notes.append(f"{name} has no towers that transformers can use, so only its text model is read")
        return notes


@dataclass(frozen=True)
class ModelFiles(ModelSource):
    """A causal language model with its tokenizer: enough to check the settings and to encode the data."""

    tokenizer: PreTrainedTokenizerBase

    @property
    def stop_ids(self) -> list[int]:
        return stop_ids_of(self.config, self.generation_config)

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def vocab_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def check_token(self, largest: int) -> None:
        """Refuses a token that has no embedding, since MPS does not check indices."""
        if largest >= self.vocab_size:
            cause = f"the tokenizer of {self.location} gives token {largest}, but the model has only {self.vocab_size}"
            raise UsageError(f"{cause} embeddings", "use the model's own tokenizer, or resize its embeddings")


def open_model(
    location: str, base: str | None = None, revision: str | None = None, *, towers: bool = False
) -> ModelFiles:
    """Opens a causal language model or its adapter. `base` replaces the model that the adapter names.

    `revision` is the commit that a run began from. If the Hub has lost it, the run's fingerprints judge the latest.
    A multimodal model is built without its `towers`, unless its adapter has tensors for them.
    """
    hub = {"revision": revision} if revision else {}
    try:
        source = open_source(location, AutoModelForCausalLM, check_causal, base, **hub)
        has_own = Path(location, "tokenizer_config.json").is_file()
        tokenizer = open_tokenizer(Repository(location) if has_own else source.repository, source.config)
    except ModelUnavailableError:
        if not revision:
            raise
        return open_model(location, base, towers=towers)
    # Where the files are missing, transformers builds a tokenizer with an empty vocab rather than fail.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"{location} has no tokenizer", "save the model's tokenizer into the same folder")
    if wrappers.is_wrapper(source.config) and not towers and not _adapts_towers(source.adapter):
        source = replace(source, model_class=wrappers.language_class(source.config, towers=False))
    return ModelFiles(**vars(source), tokenizer=tokenizer)


def _adapts_towers(adapter: SavedAdapter | None) -> bool:
    if adapter is None:
        return False
    with adapter.reading():
        return wrappers.names_a_tower(StoredWeights([adapter.folder / WEIGHTS]).shapes)


def open_source(
    location: str, model_class: Any, prepare: Callable[[str, PreTrainedConfig], None], base: str | None, **hub: Any
) -> ModelSource:
    """`prepare` checks or changes the configuration, given its model's name. `hub` has the options of `Repository`."""
    adapter = find_adapter(location, base)
    repository, config = _open_config(location if adapter is None else adapter.base, hub, adapter)
    with explaining_failures(repository.name):
        config, published = plain_config(repository, config)
    prepare(repository.name, config)
    if model_class is AutoModelForCausalLM:
        model_class = wrappers.language_class(config, towers=True)
    if adapter is not None:
        follow_vocab_size(config, adapter, model_class)
    generation = (adapter and open_generation_config(Repository(location))) or open_generation_config(repository)
    return ModelSource(location, repository, config, model_class, adapter, generation, published=published)


def _open_config(name: str, hub: dict[str, Any], adapter: SavedAdapter | None) -> tuple[Repository, PreTrainedConfig]:
    """Under an adapter, at the revision that it was trained on."""
    if adapter is not None and adapter.revision and not hub.get("revision"):
        try:
            return _open_config(name, hub | {"revision": adapter.revision}, None)
        except ModelUnavailableError:
            if adapter.fingerprint is None:  # with one, the latest revision will do if it has the same weights
                raise
    with explaining_failures(name):
        repository = Repository.open(name, **hub)
        return repository, transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **repository.options)


def open_tokenizer(repository: Repository, config: PreTrainedConfig) -> Any:
    with explaining_failures(name := repository.name):
        return transformers.AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=False, **repository.options
        )


def open_generation_config(repository: Repository) -> GenerationConfig | None:
    with explaining_failures(repository.name), suppress(OSError):  # the file is optional
        return GenerationConfig.from_pretrained(repository.name, **repository.options)
    return None


def stop_ids_of(config: PreTrainedConfig, generation: GenerationConfig | None) -> list[int]:
    """The tokens that end an answer."""
    stops = (generation and generation.eos_token_id) or getattr(config.get_text_config(), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def check_causal(name: str, config: PreTrainedConfig) -> None:
    # BERT and its kin load as "causal" models, yet see the tokens that they are asked to predict.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or wrappers.is_wrapper(config)
    if not is_known or config.is_encoder_decoder or sees_ahead:
        cause = f"{name} is a {config.model_type} model, not a causal language model"
        raise UsageError(cause, Phrase("give {model} one such as Llama, Qwen or GPT-2"))


def silence_logging() -> None:
    """Keeps transformers' progress bars and advice out of a command's own output."""
    transformers.logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()


@contextmanager
def explaining_failures(name: str) -> Iterator[None]:
    """Whatever fails in here is raised as a `ModelUnavailableError`, with its remedy."""
    try:
        yield
    except MemoryError:
        raise
    except UsageError as error:
        raise ModelUnavailableError(Phrase("cannot load the model {}: {}", name, error.cause), error.remedy) from error
    except Exception as error:  # the libraries share no base class: a damaged tokenizer file raises a bare Exception
        cause = f"cannot load the model {name}: {first_line(error)}"
        remedy: str | Phrase
        if cause.endswith(":") and isinstance(error.__cause__, Exception):  # a field of config.json, and why it fails
            cause += f" {first_line(error.__cause__)}"
        if "trust_remote_code" in str(error):
            cause += ". It needs code of its own, which Tinsmith never runs"
            remedy = "choose a model that transformers knows"
        elif "does not recognize this architecture" in str(error):
            remedy = "upgrade transformers, which may know it by now"
        elif (path := Path(name)).is_dir():
            remedy = Phrase("give {model} a folder that save_pretrained wrote, with config.json, weights and tokenizer")
        else:
            remedy = Phrase("check the name and the network (`hf auth login` if it is gated), or give {model} a folder")
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                cause += " (HF_HUB_OFFLINE is set, so only the cache was searched)"
            if "/" in name and path.parent.is_dir():
                cause += f", and the folder {path.parent} has no {path.name}"
        raise ModelUnavailableError(cause, remedy) from error
