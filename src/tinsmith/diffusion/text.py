"""Text encoders: from a caption or a prompt to tokens, and from those to what a denoiser reads."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from tinsmith.diffusion.files import PipelineFiles
from tinsmith.errors import UsageError

# Tokens or embeddings by name, each [batch, ...]. The usual embeddings are "states", [batch, length, width], and
# "pooled", [batch, width]. Only texts of one length share a batch.
Tensors = dict[str, Tensor]

_MOST_WINDOWS = 8
_MARKERS = 2  # each of CLIP's windows has its own first and last token


class TextEncoder:
    """How a family uses one of its text encoders. It holds no weights; by default it gives the last hidden states."""

    classes: ClassVar[tuple[str, ...]]  # in transformers
    inputs: ClassVar[tuple[str, ...]] = ("input_ids",)  # which of the tokenizer's outputs the model takes
    target_layers: ClassVar[tuple[str, ...]] = ()  # of an adapter; with none, the encoder is never trained
    lora_prefix = ""  # of its keys in diffusers' LoRA file
    quantizable = False  # along with the denoiser
    overflows_fp16 = False
    pads = True  # every text to `length`, for a denoiser that reads the padding too

    def __init__(self, files: PipelineFiles, name: str) -> None:
        self.files, self.name, self.tokenizer_name = files, name, name.replace("text_encoder", "tokenizer")

    def max_length(self) -> int:
        """The most tokens that it reads, from the configuration alone."""
        return 512

    def length(self) -> int:
        """A longer text is cut to so many tokens."""
        return self.max_length()

    def render(self, text: str) -> str:
        """What the tokenizer is given. A language model's text goes into its template here."""
        return text

    def embed(self, model: Any, tokens: Tensors) -> Tensors:
        """Run the encoder's `model` on the tokens, each [batch, length] on its device."""
        return {"states": model(**tokens).last_hidden_state}

    def encode(self, model: Any, tokens: Tensors) -> Tensors:
        """`embed`, for the tokens that `Tokenizers` gives."""
        return self.embed(model, tokens)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of `embed`'s tensors for the longest text, without the batch, for the dry run."""
        return {"states": (self.max_length(), self.config.hidden_size)}

    def tokenize(self, text: str) -> Tensors:
        """Each of `inputs`, [1, length] on the host."""
        padding = "max_length" if self.pads else False
        return self._checked(
            self.tokenizer(self.render(text), padding=padding, max_length=self.length(), truncation=True)
        )

    def count(self, text: str) -> int:
        """The tokens of the whole text, with its markers."""
        return len(self.tokenizer(self.render(text), verbose=False).input_ids)

    def _checked(self, encoded: Mapping[str, list[int]]) -> Tensors:
        if (
            largest := max(encoded["input_ids"])
        ) >= self.config.vocab_size:  # MPS does not check an embedding's indices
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

    def tokenize_windows(self, text: str, windows: int) -> Tensors:
        """[1, windows * length]: one piece of the text after another, each marked and padded as a whole text is."""
        first, *words, last = self.tokenizer(self.render(text), verbose=False).input_ids
        room, padding = self.length() - _MARKERS, self.tokenizer.pad_token_id
        pieces = (words[window * room :][:room] for window in range(windows))
        ids = [each for piece in pieces for each in (first, *piece, last, *[padding] * (room - len(piece)))]
        return self._checked({"input_ids": ids})

    def encode(self, model: Any, tokens: Tensors) -> Tensors:
        """Each window is read by itself. Their states are joined, and the pooled output is the first one's."""
        rows, length = tokens["input_ids"].shape
        if length <= self.max_length():
            return self.embed(model, tokens)
        embedded = self.embed(model, {name: each.reshape(-1, self.length()) for name, each in tokens.items()})
        windows = {name: each.unflatten(0, (rows, -1)) for name, each in embedded.items()}
        return {name: each.flatten(1, 2) if name == "states" else each[:, 0] for name, each in windows.items()}


class T5(TextEncoder):
    classes = ("T5EncoderModel",)
    quantizable = overflows_fp16 = True


class LanguageModel(TextEncoder):
    """Its head never runs."""

    quantizable = overflows_fp16 = True

    def hidden_states(self, model: Any, tokens: Tensors) -> Any:
        """The embeddings, and then each layer's output."""
        return model.base_model(**tokens, output_hidden_states=True, use_cache=False).hidden_states


class Qwen3(LanguageModel):
    classes = ("Qwen3ForCausalLM", "Qwen3Model")
    thinks = False

    def render(self, text: str) -> str:
        chat, options = [{"role": "user", "content": text}], {"tokenize": False, "add_generation_prompt": True}
        with self.files.reading(self.tokenizer_name):
            return str(self.tokenizer.apply_chat_template(chat, enable_thinking=self.thinks, **options))


class Tokenizers:
    """A pipeline's tokenizers together. Where all its encoders are CLIPs, a long text takes several windows."""

    def __init__(self, encoders: Mapping[str, TextEncoder], *, one_window: bool = False) -> None:
        self._encoders = encoders
        self._clips = {name: each for name, each in encoders.items() if isinstance(each, Clip)}
        self._most_windows = _MOST_WINDOWS if len(self._clips) == len(encoders) and not one_window else 1

    def windows(self, text: str) -> int:
        """The same for all encoders, whose states stand side by side, though they may split a text differently."""
        if self._most_windows == 1:
            return 1
        needed = (-(-(each.count(text) - _MARKERS) // (each.length() - _MARKERS)) for each in self._clips.values())
        return min(max(1, *needed), self._most_windows)

    def tokenize(self, text: str) -> dict[str, Tensors]:
        """By encoder."""
        if (windows := self.windows(text)) > 1:
            return {name: each.tokenize_windows(text, windows) for name, each in self._clips.items()}
        return {name: each.tokenize(text) for name, each in self._encoders.items()}

    def most_tokens(self, texts: Iterable[str]) -> dict[str, int]:
        """By encoder, the length of the longest of these texts."""
        longest: dict[str, int] = {}
        for name, tokens in (item for text in texts for item in self.tokenize(text).items()):
            longest[name] = max(longest.get(name, 0), tokens["input_ids"].shape[1])
        return longest

    def describe_cuts(self, texts: Iterable[str], kind: str) -> list[str]:
        """A note, if some of the texts are too long for even the encoder that reads the most."""
        longest = max(self._encoders.values(), key=lambda encoder: encoder.length())
        length = (longest.length() - _MARKERS) * self._most_windows + _MARKERS
        cut = sum(longest.count(each) > length for each in texts)
        return [f"{cut:,} of the {kind} are cut to the {length} tokens that the model reads"] if cut else []


def concatenate(parts: Sequence[Tensors], dim: int = 0) -> Tensors:
    """The tensors of each name, from the parts that have one."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part], dim) for name in names}


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
