"""Text encoders: from a caption or a prompt to tokens, and from those to what a denoiser reads."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from tinsmith.diffusion.files import PipelineFiles
from tinsmith.errors import UsageError

# Tokens or embeddings by name, each [batch, ...]. The usual embeddings are "states", [batch, length, width], and
# "pooled", [batch, width]. All texts give the same shapes, so an encoder whose padding must be ignored adds a mask.
Tensors = dict[str, Tensor]


class TextEncoder:
    """How a family uses one of its text encoders. It holds no weights; by default it gives the last hidden states."""

    classes: ClassVar[tuple[str, ...]]  # in transformers
    inputs: ClassVar[tuple[str, ...]] = ("input_ids",)  # which of the tokenizer's outputs the model takes
    target_layers: ClassVar[tuple[str, ...]] = ()  # of an adapter; with none, the encoder is never trained
    lora_prefix = ""  # of its keys in diffusers' LoRA file
    quantizable = False  # along with the denoiser
    overflows_fp16 = False

    def __init__(self, files: PipelineFiles, name: str) -> None:
        self.files, self.name, self.tokenizer_name = files, name, name.replace("text_encoder", "tokenizer")

    def max_length(self) -> int:
        """The most tokens that it reads, from the configuration alone."""
        return 512

    def length(self) -> int:
        """Every text is padded or cut to so many tokens."""
        return self.max_length()

    def render(self, text: str) -> str:
        """What the tokenizer is given. A language model's text goes into its template here."""
        return text

    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        """Run the encoder's `model` on the tokens, each [batch, length] on its device."""
        return {"states": model(**tokens).last_hidden_state}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of `embed`'s tensors without the batch, for the dry run."""
        return {"states": (self.max_length(), self.config.hidden_size)}

    def tokenize(self, text: str) -> Tensors:
        """Each of `inputs`, [1, length] on the host."""
        encoded = self.tokenizer(self.render(text), padding="max_length", max_length=self.length(), truncation=True)
        if (largest := max(encoded.input_ids)) >= self.config.vocab_size:  # MPS does not check an embedding's indices
            cause = f"the {self.tokenizer_name} of {self.files.name} gives token {largest}"
            remedy = "restore the pipeline's own tokenizer"
            raise UsageError(f"{cause}, but its encoder has only {self.config.vocab_size} embeddings", remedy)
        return {name: torch.tensor([encoded[name]], device="cpu") for name in self.inputs}

    @cached_property
    def config(self) -> Any:
        with self.files.reading(self.name):
            kind = getattr(transformers, self.files.class_name(self.name, self.classes))
            return kind.config_class.from_dict(self.files.config(self.name)).get_text_config()

    @cached_property
    def tokenizer(self) -> Any:
        with self.files.reading(self.tokenizer_name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.files.folder / self.tokenizer_name, trust_remote_code=False, local_files_only=True
            )
        # Where the files are missing, transformers builds a tokenizer with no vocab rather than fail.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UsageError(f"the {self.tokenizer_name} of {self.files.name} has no vocabulary", "restore its files")
        return tokenizer


class Clip(TextEncoder):
    """It is too small for quantizing to be worth the error."""

    classes: ClassVar[tuple[str, ...]] = ("CLIPTextModel", "CLIPTextModelWithProjection")
    target_layers = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")
    lora_prefix = "text_model."  # which later versions of transformers leave out, and diffusers then strips

    def max_length(self) -> int:
        return int(self.config.max_position_embeddings)

    def length(self) -> int:
        return int(min(self.max_length(), self.tokenizer.model_max_length))


class T5(TextEncoder):
    classes = ("T5EncoderModel",)
    quantizable = overflows_fp16 = True


def concatenate(parts: Sequence[Tensors], dim: int = 0) -> Tensors:
    """The tensors of each name, from the parts that have one."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part], dim) for name in names}


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
