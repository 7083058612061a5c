"""A tokenizer as llama.cpp knows it. It is told by what it does, since a fine-tune's name says nothing."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from tinsmith.export.gguf_architecture import spec_of
from tinsmith.export.gguf_file import NoGgufError
from tinsmith.messages import some_of

if TYPE_CHECKING:
    from gguf import GGUFWriter

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = rf"{_CONTRACTIONS}|{_WORD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_WORD}{_UPPER}*{_LOWER}+|{_WORD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_O200K = (
    rf"{_WORD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_WORD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?|\p{{N}}{{1,3}}|"
    rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_QWEN_35 = rf"{_CONTRACTIONS}|{_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
# llama.cpp's names for the ways to split text, and for whether a word that is a token is taken whole.
_SPLITTERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_LLAMA_3,), True): "llama-bpe",
    ((_LLAMA_3,), False): "smaug-bpe",
    ((_LLAMA_3.replace("{1,3}", ""),), False): "qwen2",
    ((_QWEN_35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
    # llama.cpp merges up to every token of this vocab, which its merges are made to reach.
    ((_O200K,), True): "gpt-4o",
    ((_O200K,), False): "gpt-4o",
}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_IDLE_MERGE = "\u2400 \u2400"  # llama.cpp wants at least one, and byte-level text never has this character
_SPACE = "\u2581"
_STOP_SLOTS = 3
# In a model with Phi-3 in its name, llama.cpp drops the spaces after every added token but these. It has no other way.
_PHI_3_NAME = re.compile(r"(?i)(phi)-?(3)")
_PHI_3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class Vocab:
    """Raises UsageError if llama.cpp would split text differently."""

    def __init__(self, tokenizer: Any, config: Any, stop_ids: Iterable[int]) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise NoGgufError(f"its tokenizer, a {type(tokenizer).__name__}, has no tokenizer.json")
        size = config.vocab_size
        self._tokenizer, self._size = tokenizer, size
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        self._model = description["model"]
        # A token that was added with no row in the embedding, as for padding, is one that the model never meets.
        self._added = [token for token in description["added_tokens"] if token["id"] < size]
        if self._model["type"] != "BPE":
            raise NoGgufError(f"its tokenizer is of the kind {self._model['type']}, and only BPE is supported")
        self._tokens = {index: token for token, index in self._model["vocab"].items()}
        self._tokens |= {token["id"]: token["content"] for token in self._added}
        if max(self._tokens) >= size:
            raise NoGgufError(f"its tokenizer has {max(self._tokens) + 1:,} tokens, and its embedding only {size:,}")
        self._splitter = _splitter(description)
        self._own_kind = spec_of(config).tokenizer if self._splitter is None else None
        self._shown = spec_of(config).shown_tokens if self._own_kind else ()
        # The tokenizer's own comes first, because a chat template may ask for it by name.
        self._stops = [index for index in dict.fromkeys([tokenizer.eos_token_id, *stop_ids]) if index in self._tokens]
        self._stripping = {token["content"] for token in self._added if token["lstrip"] or token["rstrip"]}

    def warnings(self) -> list[str]:
        found = []
        if left := self._tokenizer.convert_ids_to_tokens(self._stops[_STOP_SLOTS:]):
            found.append(f"GGUF holds three stop tokens; give these to llama.cpp as stop strings: {left}")
        if self._stripping and not self._strips_as_phi_3():
            found.append(
                f"the tokenizer drops the spaces beside {some_of(self._stripping)} (lstrip or rstrip), which GGUF "
                "cannot say; llama.cpp keeps them, so it splits such text otherwise than in training"
            )
        return found

    def model_name(self, wanted: str) -> str:
        return f"{wanted} (Phi-3)" if self._strips_as_phi_3() else _PHI_3_NAME.sub(r"\1_\2", wanted)

    def _strips_as_phi_3(self) -> bool:
        added = {token["content"] for token in self._added}
        return (
            added >= {"</s>", *_PHI_3_UNSTRIPPED}
            and self._stripping == added - _PHI_3_UNSTRIPPED
            and not any(token["lstrip"] for token in self._added)
        )

    def add_to(self, writer: "GGUFWriter") -> None:
        tokens = [self._tokens.get(index, f"[PAD{index}]") for index in range(self._size)]
        writer.add_tokenizer_model(self._own_kind or ("llama" if self._splitter is None else "gpt2"))
        writer.add_tokenizer_pre(self._own_kind or self._splitter or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(self._types(tokens))
        merges = self._model["merges"]
        if self._splitter is None:
            # llama.cpp joins the neighbours whose union scores best, so the order of the merges gives the scores.
            scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([scores.get(token, -float(len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._tokenizer.tokenize("a")[0].startswith(_SPACE))
        if self._splitter is not None or self._own_kind:
            writer.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
        self._add_roles(writer)
        if self._tokenizer.chat_template:
            writer.add_chat_template(self._tokenizer.get_chat_template())

    def _types(self, tokens: list[str]) -> list[int]:
        from gguf import TokenType

        types = [TokenType.NORMAL if index in self._tokens else TokenType.UNUSED for index in range(self._size)]
        for token in self._added:
            if token["special"] and token["content"] not in self._shown:
                types[token["id"]] = TokenType.CONTROL
            elif self._splitter is not None or _SPACE not in token["content"]:  # or added indents print as _SPACE
                types[token["id"]] = TokenType.USER_DEFINED
        if self._splitter is None:
            types = [TokenType.BYTE if _BYTE_TOKEN.fullmatch(tokens[at]) else kind for at, kind in enumerate(types)]
        return [int(kind) for kind in types]

    def _add_roles(self, writer: "GGUFWriter") -> None:
        tokenizer, stops = self._tokenizer, self._stops
        if not stops:
            raise NoGgufError("it has no token that ends an answer")
        slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # which Ollama reads
        roles = {
            **dict(zip(slots, stops, strict=False)),
            writer.add_bos_token_id: tokenizer.bos_token_id,
            writer.add_unk_token_id: tokenizer.unk_token_id,
            writer.add_pad_token_id: tokenizer.pad_token_id,
        }
        for add, index in roles.items():
            if index in self._tokens:
                add(index)
        writer.add_add_bos_token(begins_with_bos(tokenizer))
        writer.add_add_eos_token(False)  # it would end every prompt


def begins_with_bos(tokenizer: Any) -> bool:
    """llama.cpp would add one to a conversation too, where in training the template alone decided."""
    adds: bool = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
    if adds and tokenizer.chat_template:
        with contextlib.suppress(TemplateError):  # it may insist on another kind of conversation
            text = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
            adds = text.startswith(tokenizer.bos_token)
    return adds


def _splitter(description: dict[str, Any]) -> str | None:
    """llama.cpp's name for a byte-level tokenizer's way to split text, or None for one in SentencePiece's style."""
    model = description["model"]
    normalizers = _steps(description["normalizer"], "normalizers")
    splitters = _steps(description["pre_tokenizer"], "pretokenizers")
    kinds = {step["type"] for step in (*normalizers, *splitters)}
    if model["byte_fallback"] and "ByteLevel" not in kinds:
        # To split at the spaces that the normalizer has just replaced is not to split at all.
        if "Replace" in kinds and all(step.get("pattern") == {"String": " "} for step in splitters):
            kinds.discard("Split")
        has_bytes = sum(_BYTE_TOKEN.fullmatch(token) is not None for token in model["vocab"]) == 256
        if has_bytes and kinds & {"Metaspace", "Replace"} and kinds <= {"Metaspace", "Replace", "Prepend"}:
            return None
    elif "ByteLevel" in kinds and all(step["type"] == "NFC" for step in normalizers):
        rules = tuple(rule for step in splitters if (rule := _rule(step)) is not None)
        if not rules and not model["merges"]:  # each byte is a token, however the text is split
            rules = ("gpt-2",)
        if name := _SPLITTERS.get((rules, model["ignore_merges"])):
            return name
    raise NoGgufError(f"llama.cpp is not known to split text as its tokenizer does ({', '.join(sorted(kinds))})")


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return [step for part in stage[key] for step in _steps(part, key)] if stage["type"] == "Sequence" else [stage]


def _rule(step: dict[str, Any]) -> str | None:
    """None if the step splits nothing."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return "gpt-2" if splits else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern if pattern == _LLAMA_3 else "unknown"  # which matches all text, so that none is removed
    return "unknown"
