"""What no probe can learn of a family of language models. `config` is that of the text model throughout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Keys = dict[str, Any]  # of a GGUF file or a config.json, with their values
Tensors = dict[str, Tensor]
Refusals = dict[str, Callable[[Any], object]]  # a reason, and the test of a `config` that it applies to


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp's model of the family differs from a plain decoder with transformers' tensors."""

    architecture: str  # llama.cpp's name
    settings: tuple[Callable[[Any], Keys], ...] = ()  # by GGUF's key, without the architecture in front
    layout: tuple[Callable[[Any, str, Tensor], Tensors], ...] = ()  # in turn, each says what a named tensor becomes
    names: dict[str, str] = field(default_factory=dict)  # in a block, by the end of a name that `gguf` cannot map
    refusals: Refusals = field(default_factory=dict)  # where llama.cpp would compute another model
    activations: tuple[str, ...] = ("silu", "swish")  # none, if the configuration has no say
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    ignored_yarn: tuple[str, ...] = ()  # options that published models set and llama.cpp lacks: these only warn
    own_yarn: tuple[str, ...] = ()  # options that `settings` and `refusals` see to
    partial_rope: bool = False  # whether the rotary embedding may leave some of a head's channels out
    slides: bool = False  # whether llama.cpp has its sliding window
    can_tie: bool = True  # whether the embedding may stand in for a head that the file lacks
    tokenizer: str | None = None  # llama.cpp's name, if it has its own code for the family's SentencePiece-style BPE
    shown_tokens: tuple[str, ...] = ()  # special tokens of that tokenizer which llama.cpp's parsers must see as text
    # Ollama's built-in RENDERER and PARSER, given the chat template's prompt for a question with tools.
    ollama: Callable[[str], dict[str, str]] = lambda prompt: {}


@dataclass(frozen=True)
class Mlx:
    """How mlx-lm reads the family's files."""

    assumed: Keys = field(default_factory=dict)  # what it takes for a key that config.json lacks
    reads_rope_parameters: bool = False  # or else only rope_theta and rope_scaling
    scales_rope: bool = True  # or else it runs the plain RoPE, whatever config.json says
    older_keys: Callable[[Any], Keys] = lambda config: {}  # that it needs, and transformers no longer saves
    changed_keys: Callable[[Any], Keys] = lambda config: {}  # that it would misread as transformers has them
    model_type: str | None = None  # where it knows the text model only by another name, as its multimodal model's
    vocab_size: int | None = None  # what it takes for a multimodal model's, unless the outer configuration has one
    layout: Callable[[str, Tensor], tuple[str, Tensor]] | None = None  # if it cannot read a stored tensor as it is
    stacks_experts: bool = False  # whether it reads them only in stacks, where transformers saves each by itself
    takes_adapters: bool = True  # whether it has each linear layer under transformers' name


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # of the text model's configuration
    gguf: Gguf | None = None  # without it, GGUF and Ollama are refused
    mlx: Mlx | None = None  # without it, mlx-lm gets a merged model with the older keys for RoPE
