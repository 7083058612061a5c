"""A causal language model with random weights, from a configuration alone."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from tinsmith.errors import UsageError
from tinsmith.models.files.configs import config_from, plain_config
from tinsmith.models.files.folders import read_json
from tinsmith.models.files.hub import Repository
from tinsmith.models.opening import ModelFiles, check_causal, explaining_failures
from tinsmith.models.wrappers import language_class

_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}  # ids 0, 1 and 2, as in Llama
# The layers of llama2.c's 15M model, most of whose weights are a vocabulary that this one does without.
_SMALL_LLAMA = {
    "hidden_size": 288,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}


def open_config(location: str | None) -> ModelFiles:
    """`location` is a Hub name, a folder or a JSON file; None is a small Llama. With no tokenizer, tokens are bytes."""
    name = location or "the small Llama"
    path = None if location is None else Path(location).expanduser()
    with explaining_failures(name):
        repository = Repository(name, cached_only=True) if path is None or path.exists() else Repository.open(name)
        options = repository.options | {"trust_remote_code": False}
        tokenizer: Any = None
        values: dict[str, Any] = {}
        if path is not None and not path.exists():
            values, _ = PreTrainedConfig.get_config_dict(name, **repository.options)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        elif path is not None:
            folder, file = (path, path / CONFIG_NAME) if path.is_dir() else (path.parent, path)
            values = read_json(file)
            if any(folder.glob("tokenizer*.json")) or (folder / "tokenizer.model").exists():
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    if tokenizer is None:
        tokenizer = _byte_tokenizer()
        values |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    values = _with_model_type(name, values, tokenizer)
    with explaining_failures(name):
        config, published = plain_config(repository, config_from(values), values)
    check_causal(name, config)
    kind = language_class(config, towers=False)
    return ModelFiles(name, repository, config, kind, None, None, tokenizer, published=published)


def _with_model_type(name: str, values: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    if "model_type" not in values:
        # transformers would keep a misspelt key as an attribute, and build the model at its default size.
        if unknown := sorted(values.keys() - transformers.LlamaConfig().to_dict().keys() - {"rope_theta"}):
            cause = f"{name} names no model_type, and a Llama has no {', '.join(unknown)}"
            raise UsageError(cause, f"use transformers' names, such as {', '.join(_SMALL_LLAMA)}")
        tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        values = {"model_type": "llama", "vocab_size": len(tokenizer)} | tokens | _SMALL_LLAMA | values
    if str(values["model_type"]) not in transformers.CONFIG_MAPPING:
        raise UsageError(f"transformers knows no model_type {values['model_type']!r}, which {name} names", "try llama")
    return values


def _byte_tokenizer() -> PreTrainedTokenizerBase:
    vocab = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocab)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    bos = _SPECIAL_TOKENS["bos_token"]
    backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, vocab.index(bos))])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL_TOKENS)


def fresh_model(files: ModelFiles, dtype: torch.dtype, device: torch.device, seed: int) -> PreTrainedModel:
    """Built where it trains and in its dtype, so that no second copy ever exists."""
    torch.manual_seed(seed)
    with device:
        kind = language_class(files.config, towers=True)  # there are no files to copy them from
        model: PreTrainedModel = kind.from_config(files.config, dtype=dtype, trust_remote_code=False)
    return model
