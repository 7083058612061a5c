"""A Modelfile for Ollama, which words a conversation with a Go template and not with the model's own Jinja one.

The Go template is read off the Jinja one: render conversations whose messages are marks, and keep what lies between.
"""

import datetime
import json
import re
from dataclasses import dataclass
from typing import Any

from tinsmith.errors import UsageError
from tinsmith.export.gguf_vocabulary import begins_with_bos

MODEL_FILE = "model.gguf"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_SYSTEM = "Mark0sKram"  # the mark of a system message
_CHECKED = ("u", "uau", "uauau", "su", "suau", "suauau")  # conversations, as their roles
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class _Wording:
    """The text around the messages. The system message's mark is part of it, wherever the template puts that."""

    opening: str  # before the first of several questions
    only: str  # before a question that is the first and the last
    before_answer: str
    before_question: str
    before_last: str  # before the last of several questions
    prompt: str  # after the last question

    def words(self, marks: list[str]) -> str:
        between = [self.before_answer, self.before_question] * (len(marks) // 2)
        before = [self.opening, *between[:-1], self.before_last] if between else [self.only]
        return "".join(text + mark for text, mark in zip(before, marks, strict=True)) + self.prompt


def modelfile(tokenizer: Any, stop_ids: list[int], generation: Any) -> str:
    """Raises UsageError if no Go template words conversations as the model's own does."""
    lines = [f"FROM ./{MODEL_FILE}", f'TEMPLATE """{go_template(tokenizer)}"""']
    stops = tokenizer.convert_ids_to_tokens(sorted({*stop_ids, tokenizer.eos_token_id} - {None}))
    # The rest of them stop by their ids, from the GGUF file; a Modelfile cannot quote these characters.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and not re.search(r'["\r\n]', stop)]
    values = {name: getattr(generation, name, None) for name in _SAMPLING}
    values["repeat_penalty"] = getattr(generation, "repetition_penalty", None) or 1.0  # Ollama's default is 1.1
    lines += [f"PARAMETER {name} {value}" for name, value in values.items() if value is not None]
    return "\n".join(lines) + "\n"


def go_template(tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        return "{{ .Prompt }}"
    plain, guided = _learn(tokenizer, ""), _learn(tokenizer, "s")
    if plain is None or (guided is None and _SYSTEM in (_render(tokenizer, "su") or "")):
        raise UsageError(
            "Ollama's templates cannot word a conversation as this model's chat template does; export it with "
            "--format gguf for llama.cpp or LM Studio, which run the template itself"
        )
    # A template that has no system message gets it in front of the first question, as is usual.
    guided = guided or _Wording(
        **vars(plain) | {key: f"{vars(plain)[key]}{_SYSTEM}\n\n" for key in ("opening", "only")}
    )

    def say(part: str) -> str:
        without, with_system = (_go_text(vars(wording)[part]) for wording in (plain, guided))
        if without == with_system:
            return without
        return "{{ if $.System }}" + with_system + "{{ else }}" + without + "{{ end }}"

    return "\n".join(
        [
            "{{- $first := true }}",
            "{{- range $index, $message := .Messages }}",
            "{{- $last := eq (len (slice $.Messages $index)) 1 }}",
            '{{- if eq .Role "assistant" }}' + say("before_answer") + "{{ .Content }}",
            '{{- else if ne .Role "system" }}',
            "{{- if and $first $last }}" + say("only"),
            "{{- else if $first }}" + say("opening"),
            "{{- else if $last }}" + say("before_last"),
            "{{- else }}" + say("before_question"),
            "{{- end }}{{ .Content }}{{ $first = false }}",
            "{{- if $last }}" + say("prompt") + "{{ end }}",
            "{{- end }}",
            "{{- end }}",
        ]
    )


def _learn(tokenizer: Any, start: str) -> _Wording | None:
    """The wording of conversations that begin with these roles, if it predicts all of those that are checked."""
    texts = {roles: _render(tokenizer, roles) for roles in _CHECKED if roles[0] == (start or "u")}
    if None in texts.values():
        return None
    short, long = (_between(str(texts[start + roles])) for roles in ("u", "uauau"))
    if (len(short), len(long)) != (2, 6) or (start and _SYSTEM not in "".join(short)):
        return None
    wording = _Wording(long[0], short[0], long[1], long[2], long[4], long[5])
    is_right = all(wording.words(_marks(roles)[len(start) :]) == text for roles, text in texts.items())
    return wording if is_right else None


def _marks(roles: str) -> list[str]:
    return [f"Mark{index}{role}Kram" for index, role in enumerate(roles)]


def _between(text: str) -> list[str]:
    """The system message's mark stays in."""
    return re.split(r"Mark\d[ua]Kram", text)


def _render(tokenizer: Any, roles: str) -> str | None:
    messages = [{"role": _ROLES[role], "content": mark} for role, mark in zip(roles, _marks(roles), strict=True)]
    try:
        text: str = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # a template refuses with an error of its own, and a faulty one with any of Python's
        return None
    return text.removeprefix(tokenizer.bos_token) if begins_with_bos(tokenizer) else text  # Ollama adds that one


def _go_text(text: str) -> str:
    """As quoted strings, so that no character of the text can end the template or begin an action."""
    actions = {_SYSTEM: "$.System", datetime.date.today().isoformat(): "currentDate"}
    parts = re.split(f"({'|'.join(actions)})", text)
    return "".join("{{ " + actions.get(part, json.dumps(part, ensure_ascii=False)) + " }}" for part in parts if part)
