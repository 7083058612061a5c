"""What Tinsmith knows of one family of language models."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reference:
    """The family's classes in transformers, which the tests hold the fused ops against.

    `patch` fuses a module of any model whose code is that of one of these classes.
    """

    folder: str  # under transformers.models
    prefix: str  # of the classes' names, such as "Llama"
    norm: Literal["plain", "offset"] | None = "plain"  # "offset" scales by 1 + weight
    mlp: Literal["separate", "joined"] | None = "separate"  # gate_proj and up_proj, or one gate_up_proj
    rope: bool = True
    heads: tuple[str, ...] = ("ForCausalLM",)  # the ends of the names of the classes that compute the loss


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # of the text model's configuration
    reference: Reference | None = None
    packs: bool = False  # tokens meet only in attention, so that samples may share a row
