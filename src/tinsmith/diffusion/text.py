"""Turns captions and prompts into what a denoiser reads, exactly as each family's pipeline in diffusers does."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from tinsmith.diffusion.components import component_class, reading
from tinsmith.diffusion.pipeline import FLUX, SD, Family, Pipeline, tokenizer_of
from tinsmith.errors import UsageError

# "states" is [batch, tokens, width], and "pooled" is [batch, width]. An encoder gives either or both.
Embedding = dict[str, Tensor]

_T5_LENGTH = 512


class Tokenizer:
    """Of one text encoder. It pads or cuts every text to `length` tokens."""

    def __init__(self, pipeline: Pipeline, encoder: str) -> None:
        self._name, self._pipeline = tokenizer_of(encoder), pipeline
        with reading(pipeline, self._name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                pipeline.folder / self._name, trust_remote_code=False, local_files_only=True
            )
        # Where the files are missing, transformers builds a tokenizer with no words rather than fail.
        if len(self._tokenizer) <= len(self._tokenizer.added_tokens_decoder) + 1:
            raise UsageError(f"the {self._name} of {pipeline.name} has no vocabulary; restore its files")
        self._vocab_size = pipeline.config(encoder).get("vocab_size", len(self._tokenizer))
        self.length = text_length(pipeline, encoder, self._tokenizer.model_max_length)

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, padding="max_length", max_length=self.length, truncation=True).input_ids
        if max(ids) >= self._vocab_size:  # MPS does not check an embedding's indices
            raise UsageError(
                f"the {self._name} of {self._pipeline.name} gives token {max(ids)}, but its encoder has only "
                f"{self._vocab_size} embeddings; restore the pipeline's own tokenizer"
            )
        return ids

    def cuts(self, text: str) -> bool:
        return len(self._tokenizer(text, verbose=False).input_ids) > self.length


def open_tokenizers(pipeline: Pipeline) -> dict[str, Tokenizer]:
    return {encoder: Tokenizer(pipeline, encoder) for encoder in pipeline.family.text_encoders}


def text_length(pipeline: Pipeline, encoder: str, tokenizer_limit: int = _T5_LENGTH) -> int:
    if encoder in pipeline.family.t5:
        return _T5_LENGTH
    default = transformers.CLIPTextConfig().max_position_embeddings
    return int(min(tokenizer_limit, pipeline.config(encoder).get("max_position_embeddings", default)))


def describe_cuts(tokenizers: Mapping[str, Tokenizer], texts: Iterable[str], kind: str) -> list[str]:
    """A note, if some of the texts are too long for even the encoder that reads the most."""
    longest = max(tokenizers.values(), key=lambda tokenizer: tokenizer.length)
    cut = sum(map(longest.cuts, texts))
    return [f"{cut:,} of the {kind} are cut to the {longest.length} tokens that the model reads"] if cut else []


def embed(family: Family, name: str, encoder: Any, tokens: Tensor) -> Embedding:
    if family is SD or name in family.t5:
        return {"states": encoder(tokens).last_hidden_state}
    if family is FLUX:
        return {"pooled": encoder(tokens).pooler_output}
    output = encoder(tokens, output_hidden_states=True)
    pooled = {"pooled": output.text_embeds} if name == family.clips[-1] else {}
    return {"states": output.hidden_states[-2], **pooled}


def join(parts: Iterable[Embedding], device: torch.device, dtype: torch.dtype) -> Embedding:
    """Those of a family's encoders, in their order, as the denoiser takes them."""
    columns: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, tensor in part.items():
            columns.setdefault(name, []).append(tensor.to(device).to(dtype))
    return {name: torch.cat(tensors, -1) for name, tensors in columns.items()}


def stack(rows: list[Embedding]) -> Embedding:
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def empty_embedding(pipeline: Pipeline, name: str, tokens: Tensor) -> Embedding:
    """With the shapes that `embed` gives, from the configuration alone."""
    family, config = pipeline.family, component_class(pipeline, name).config_class.from_dict(pipeline.config(name))
    shapes = {} if family is FLUX and name in family.clips else {"states": (*tokens.shape, config.hidden_size)}
    if family is not SD and name == family.clips[-1]:
        shapes["pooled"] = (len(tokens), config.hidden_size if family is FLUX else config.projection_dim)
    return {key: torch.empty(shape, device=tokens.device) for key, shape in shapes.items()}
