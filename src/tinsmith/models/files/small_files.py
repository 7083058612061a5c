"""All of a model's folder but its weights. A result takes these from its base, with only what has changed.

Saving them through transformers would rewrite them in its own latest terms, which other programs do not all read.
"""

import copy
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from tinsmith.models.files.configs import config_from
from tinsmith.models.files.folders import read_json, write_json
from tinsmith.models.files.formats.published import Published

_PROCESSOR = [f"{part}_config.json" for part in ("preprocessor", "processor", "video_preprocessor", "audio_tokenizer")]
_CARRIED = (*_PROCESSOR, "chat_template.json", "LICENSE", "LICENSE.md", "LICENSE.txt", "USE_POLICY.md", "NOTICE")
_VOCAB = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_TOKENIZER = ("tokenizer_config.json", *_VOCAB, "special_tokens_map.json", "chat_template.jinja")
# The first names code, which is never copied; the second, the base's own file of weights.
_STALE_KEYS = ("auto_map", "transformers_weights")


class SmallFiles:
    """`fetch` gives the path of one of the base's files, or None. They are read now: a base may move during a run."""

    def __init__(self, fetch: Callable[[str], Path | None], published: Published) -> None:
        carried = [name for name in _CARRIED if published.text_type is None or name not in _PROCESSOR]
        paths = {name: path for name in (CONFIG_NAME, *carried, *_TOKENIZER) if (path := fetch(name))}
        self.config: dict[str, Any] = _without_stale_keys(published.plain_config(read_json(paths[CONFIG_NAME])))
        self._carried = {name: paths[name].read_bytes() for name in _CARRIED if name in paths}
        self._tokenizer = {name: paths[name].absolute() for name in _TOKENIZER if name in paths}

    def config_for(self, changed: PreTrainedConfig, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """The base's config.json, with the vocab size and the ties of `changed`."""
        values = copy.deepcopy(self.config)
        original = config_from(values)
        text = values.get("text_config") or values
        if (size := changed.get_text_config().vocab_size) != original.get_text_config().vocab_size:
            text["vocab_size"] = size
            values |= {"vocab_size": size} if "vocab_size" in values else {}
        if _is_tied(original) and not _is_tied(changed):
            text["tie_word_embeddings"] = values["tie_word_embeddings"] = False
        if dtype is not None:
            if not values.keys() & {"dtype", "torch_dtype"}:
                values["dtype"] = None
            for part in (values, *(each for each in values.values() if isinstance(each, dict))):
                part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, str(dtype).removeprefix("torch."))
        return values

    def write(self, folder: Path, config: dict[str, Any], tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Writes config.json, and the base's other files where the folder has none of its own."""
        write_json(folder / CONFIG_NAME, config)
        present = set(folder.iterdir())
        for name in self._carried.keys() - {path.name for path in present}:
            (folder / name).write_bytes(self._carried[name])
        if tokenizer is not None and not self._copy_tokenizer(folder, tokenizer):
            for name in (*self._tokenizer, "chat_template.json"):  # a processor would take that over the new one
                (folder / name).unlink(missing_ok=True)
            tokenizer.save_pretrained(folder)
        for path in set(folder.glob("*_config.json")) - present:
            with suppress(ValueError):  # what is no JSON is the base's own affair
                if (kept := _without_stale_keys(values := read_json(path))) != values:
                    write_json(path, kept)

    def _copy_tokenizer(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Whether the base's files give this tokenizer."""
        with suppress(Exception):  # they may be gone, and a damaged one raises a bare Exception
            for name, path in self._tokenizer.items():
                shutil.copyfile(path, folder / name)
            copied = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return is_same_tokenizer(copied, tokenizer)
        return False


def is_same_tokenizer(first: Any, second: Any) -> bool:
    """Whether the two encode text and render conversations alike."""

    def contents(each: Any) -> tuple[object, ...]:
        rules = each.backend_tokenizer.to_str() if hasattr(each, "backend_tokenizer") else each.get_vocab()
        return rules, each.chat_template, each.bos_token, each.eos_token, each.pad_token

    return contents(first) == contents(second)


def add_older_keys(folder: Path) -> None:
    """Makes the config.json that transformers has just saved one that other programs read too."""
    values = _without_stale_keys(read_json(folder / CONFIG_NAME))
    text = values.get("text_config") or values
    text |= older_rope_keys(text.get("rope_parameters") or {})
    write_json(folder / CONFIG_NAME, values)


def older_rope_keys(rope: dict[str, Any]) -> dict[str, Any]:
    """The keys of config.json that these `rope_parameters` replaced, which are all that mlx-lm and Ollama read."""
    older = {}
    if "full_attention" in rope:
        older["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = rope["full_attention"]
    shared = ("rope_theta", "partial_rotary_factor")
    older |= {key: rope.get(key) for key in shared if key == "rope_theta" or "rope_local_base_freq" not in older}
    if rope.get("rope_type", "default") not in ("default", "proportional"):
        scaling = {key: value for key, value in rope.items() if key not in shared}
        older["rope_scaling"] = scaling | {"type": rope["rope_type"]}
    return {key: value for key, value in older.items() if value is not None}


def _without_stale_keys(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in _STALE_KEYS}
    return {key: _without_stale_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _is_tied(config: PreTrainedConfig) -> bool:
    return any(getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config()))
