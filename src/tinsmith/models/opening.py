"""Opens a model in a folder or on the Hub: all but its weights, so that a mistake is found before they are read."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from tinsmith.errors import Phrase, UsageError
from tinsmith.messages import first_line
from tinsmith.models.adapters.folder import SavedAdapter, find_adapter
from tinsmith.models.adapters.resizing import follow_vocab_size
from tinsmith.models.files.hub import Repository
from tinsmith.models.files.small_files import SmallFiles
from tinsmith.models.files.stored_weights import StoredWeights, check_format, open_weights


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

    @property
    def base(self) -> str | None:
        """The model under the adapter, if `location` is an adapter's folder."""
        return None if self.adapter is None else self.adapter.base

    def stored_weights(self) -> StoredWeights:
        with explaining_failures(self.repository.name):
            return open_weights(self.repository, self.config)

    def small_files(self) -> SmallFiles:
        with explaining_failures(self.repository.name):
            return SmallFiles(self.repository.fetch_optional)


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


def open_model(location: str, base: str | None = None, revision: str | None = None) -> ModelFiles:
    """Opens a causal language model or its adapter. `base` replaces the model that the adapter names.

    `revision` is the commit that a run began from. If the Hub has lost it, the run's fingerprints judge the latest.
    """
    hub = {"revision": revision} if revision else {}
    try:
        source = open_source(location, AutoModelForCausalLM, check_causal, base, **hub)
        has_own = Path(location, "tokenizer_config.json").is_file()
        tokenizer = open_tokenizer(Repository(location) if has_own else source.repository, source.config)
    except ModelUnavailableError:
        if not revision:
            raise
        return open_model(location, base)
    # Where the files are missing, transformers builds a tokenizer with an empty vocab rather than fail.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"{location} has no tokenizer", "save the model's tokenizer into the same folder")
    return ModelFiles(**vars(source), tokenizer=tokenizer)


def open_source(
    location: str, model_class: Any, prepare: Callable[[str, PreTrainedConfig], None], base: str | None, **hub: Any
) -> ModelSource:
    """`prepare` checks or changes the configuration, given its model's name. `hub` has the options of `Repository`."""
    adapter = find_adapter(location, base)
    repository, config = _open_config(location if adapter is None else adapter.base, hub, adapter)
    prepare(repository.name, config)
    check_format(repository.name, config)
    if adapter is not None:
        follow_vocab_size(config, adapter, model_class)
    generation = (adapter and open_generation_config(Repository(location))) or open_generation_config(repository)
    return ModelSource(location, repository, config, model_class, adapter, generation)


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
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or sees_ahead:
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
