"""A Modelfile for Ollama. It runs the GGUF file's own chat template only from 0.30 on, so it gets one in Go as well.

To read that off the Jinja one, conversations whose parts are marks are rendered, and the text between each two is kept.
It must follow from their kinds and from the mode: whether there is a system message, tools, and thinking turned off.
A conversation is spelled with a letter for each mark: (q)uestion, (r)easoning, (a)nswer, (c)omment beside calls, and
a call's (n)ame, (k)ey, (v)alue and (t)ool result. From the last question on, where many templates differ, in capitals.
"""

import datetime
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from tinsmith.errors import Phrase, UsageError
from tinsmith.export.gguf_vocab import begins_with_bos
from tinsmith.models.families.spec import Gguf
from tinsmith.models.opening import ModelFiles

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_ELSEWHERE = Phrase("export it with {format:gguf} for llama.cpp or LM Studio, which run the template itself")
_SYSTEM, _TOOL_LIST, _TOOL_NAME, _CALL_ID = "MarkSystemKram", "MarkToolsKram", "MarkFunction", "MarkIdent"
_MARK = re.compile(r"Mark\d+[a-zA-Z]Kram")
_ROUNDS = ("nt", "nkvkvt", "nkvnkvtt", "nntt", "cnt", "rnt", "rcnt")  # of calls and their results
_SHAPES = ("Q{X}", "Q{X}{X}", "q{x}aQ", "q{x}{x}raQ", "q{x}Q", "qaQ{X}")
_CONVERSATIONS = ("Q", "qaQ", "qaqaQ", "qraQ", *(shape.format(x=x, X=x.upper()) for x in _ROUNDS for shape in _SHAPES))
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "y"}}, "required": ["x"]}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL_NAME + each, "description": "z", "parameters": _PARAMETERS}}
    for each in "AB"
]
_MODES = ("$.System", "$.Tools", "and $.IsThinkSet (not $.Think)")
Mode = tuple[bool, ...]  # whether each of those holds

# Go's JSON has no spaces and escapes HTML, so "spaced" walks over it and writes what Jinja's `tojson` would.
# Here and in _TOOL, @ stands for one level of indentation, or for nothing if the JSON is on one line.
_SPACED = r"""
{{- define "spaced@" }}{{ $rest := . }}{{ $quoted := false }}{{ $line := "" }}{{ if "@" }}{{ $line = "\n" }}{{ end }}
{{- range len . }}{{ $next := printf "%.1s" $rest }}{{ $two := printf "%.2s" $rest }}{{ $six := printf "%.6s" $rest }}
{{- if eq $six `\u003c` }}<{{ $next = $six }}{{ else if eq $six `\u003e` }}>{{ $next = $six }}
{{- else if eq $six `\u0026` }}&{{ $next = $six }}
{{- else if or (eq $next `\`) (eq $two "{}" "[]") }}{{ $two }}{{ $next = $two }}
{{- else if eq $next `"` }}"{{ $quoted = not $quoted }}{{ else if $quoted }}{{ $next }}
{{- else if eq $next "{" "[" }}{{ $line = print $line "@" }}{{ $next }}{{ $line }}
{{- else if eq $next "}" "]" }}{{ if "@" }}{{ $line = print "\n" (slice $line (len "\n@")) }}{{ end }}
{{- $line }}{{ $next }}
{{- else if eq $next "," }},{{ or $line " " }}{{ else if eq $next ":" }}: {{ else }}{{ $next }}
{{- end }}{{ $rest = slice $rest (len $next) }}{{ end }}{{ end }}"""
# In the usual order of the keys, where Ollama's has `required` before `properties`.
_TOOL = r"""
{{- $with := .Function.Parameters }}{{ $required := "" }}
{{- if $with.Required }}{{ $required = print `,"required":` (json $with.Required) }}{{ end }}
{{- template "spaced@" print `{"type":"function","function":{"name":` (json .Function.Name) `,"description":`
  (json .Function.Description) `,"parameters":{"type":"object","properties":` $with.Properties.String
  $required "}}}" }}"""
# @ and a letter stand for that kind of part, @$ for the generation prompt, and @! for the tags of an answer.
_MESSAGES = """{{- $previous := "^" }}{{ $last := 0 }}
{{- range $index, $message := .Messages }}{{ if eq .Role "user" }}{{ $last = $index }}{{ end }}{{ end }}
{{- range $index, $message := .Messages }}{{ $capital := ge $index $last }}
{{- if eq .Role "user" }}@q{{ else if eq .Role "tool" }}@t{{ else if eq .Role "assistant" }}
{{- if $message.Thinking }}@r{{ end }}{{ if not $message.ToolCalls }}@a{{ else if .Content }}@c{{ end }}
{{- range $message.ToolCalls }}@n{{ range $key, $value := .Function.Arguments }}@k@v{{ end }}{{ end }}
{{- end }}@!{{ end }}@$"""
_FIELDS = {"r": "$message.Thinking", "n": ".Function.Name", "k": "$key", "v": "$value"}


def modelfile(files: ModelFiles, spec: Gguf) -> tuple[str, list[str]]:
    """All but its FROM lines, and warnings of where Ollama's prompt is not that of the chat template."""
    tokenizer, generation = files.tokenizer, files.generation_config
    lines, warnings = _template(tokenizer, spec)
    stops = tokenizer.convert_ids_to_tokens(sorted({*files.stop_ids, tokenizer.eos_token_id} - {None}))
    # The rest of them stop by their ids, from the GGUF file; a Modelfile cannot quote these characters.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and not re.search(r'["\r\n]', stop)]
    values = {name: getattr(generation, name, None) for name in _SAMPLING}
    values["repeat_penalty"] = getattr(generation, "repetition_penalty", None) or 1.0  # Ollama's default is 1.1
    lines += [f"PARAMETER {name} {value}" for name, value in values.items() if value is not None]
    return "\n".join([*lines, ""]), warnings


def _template(tokenizer: Any, spec: Gguf) -> tuple[list[str], list[str]]:
    if not tokenizer.chat_template:
        return ['TEMPLATE """{{ .Prompt }}"""'], []
    probe = Probe(tokenizer)
    prompt, with_tools = probe.render("Q"), probe.render("Q", tools=True)
    built_in = spec.ollama(with_tools or "")
    lines, warnings = [f"{key} {name}" for key, name in built_in.items()], []
    # Ollama turns thinking on by default for any model that can think, which would change the prompt of this one.
    thinks = not probe.holds_back_thinking()
    if not thinks:
        warnings.append("thinking is off by default in this chat template, so in Ollama it cannot be turned on")
    if "RENDERER" in built_in:
        return lines, [*warnings, "Ollama prompts this family with its own code, which may differ from the template"]
    if (layout := learn(probe, has_parser=bool(built_in))) is None:
        raise UsageError("Ollama's templates cannot render a conversation as this chat template does", _ELSEWHERE)
    if layout.tool_list:
        warnings.append("Ollama sorts a tool's parameters and a call's arguments by name, so train with them sorted")
    elif with_tools not in (None, prompt):
        warnings.append(f"the Modelfile has no tools, since Ollama's templates cannot follow this one's; {_ELSEWHERE}")
    return [f'TEMPLATE """{layout.in_go(think_tags=thinks and probe.has_think_tags)}"""', *lines], warnings


class Probe:
    """Renders conversations of marks with a tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._bos = tokenizer.bos_token if begins_with_bos(tokenizer) else ""  # Ollama adds that one
        self.has_think_tags = "</think>" in tokenizer.get_chat_template()
        self._takes_system = self._takes_strings = True
        self._takes_strings = bool(_MARK.search(self.render("Q") or ""))  # SmolVLM's takes only lists of parts
        self._takes_system = _SYSTEM in (self.render("Q", system=True) or "")

    def holds_back_thinking(self) -> bool:
        """Whether the template has a switch for it, which is off by default."""
        return self.render("Q", thinking=True) != self.render("Q")

    def render(self, kinds: str, system: bool = False, tools: bool = False, thinking: bool | None = None) -> str | None:
        """The prompt, or None if the template refuses. Without `thinking`, the template's default holds."""
        messages = _messages(kinds)
        if system and self._takes_system:
            messages.insert(0, {"role": "system", "content": _SYSTEM})
        elif system:  # it goes in front of the first question, as is usual
            messages[0]["content"] = f"{_SYSTEM}\n\n{messages[0]['content']}"
        if not self._takes_strings:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        switch = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        options = {"tools": _TOOLS if tools else None, "tokenize": False, "add_generation_prompt": True, **switch}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options)).removeprefix(self._bos)
        except Exception:  # a template refuses with an error of its own, and a faulty one with any of Python's
            return None


@dataclass
class Layout:
    """The text that a chat template puts around the parts of a conversation."""

    texts: dict[str, dict[Mode, str]]  # between two kinds, such as "qa"; "^" is the start and "$" the end
    as_json: set[str]  # the kinds whose strings are quoted
    tool_list: str  # in Go, or empty if the layout has no tools

    def in_go(self, *, think_tags: bool) -> str:
        # Ollama finds the tags by which it parses an answer in branches of these shapes, which need never run.
        tags = "{{ if false }}<think>{{ .Thinking }}</think>{{ end }}" if think_tags else ""
        skeleton = _MESSAGES.replace('"user"', '"user" "tool"')  # a tool's result is then a question
        if self.tool_list:
            answer, call = (next(iter(self.texts[pair].values())) for pair in ("qa", "qn"))
            tags += "{{ if and false .ToolCalls }}" + call.removeprefix(answer).partition("{")[0] + "{{ end }}"
            skeleton = _MESSAGES + _SPACED.replace("@", "") + _SPACED.replace("@", "    ")
        parts = {kind: _if("$capital", self._part(kind.upper()), self._part(kind)) for kind in "qrcnkvt"}
        parts |= {"a": self._part("a"), "!": tags, "$": self._before("$", "")}
        return re.sub("@(.)", lambda at: parts[at[1]], skeleton)

    def _part(self, kind: str) -> str:
        """What comes before a part of this kind, and the part. Nothing, if the template leaves it out."""
        if not (seen := [texts for pair, texts in self.texts.items() if pair[1] == kind and pair[0] != "^"]):
            return ""
        field = _FIELDS.get(kind.lower(), ".Content")
        content, as_json = "{{ " + field + " }}", '{{ template "spaced" json ' + field + " }}"
        if kind in self.as_json:
            content = as_json
        elif kind in "vV":
            content = _if('eq (printf "%T" $value) "string"', content, as_json)
        return self._before(kind, self._by_mode(seen[0])) + content + '{{ $previous = "' + kind + '" }}'

    def _before(self, kind: str, otherwise: str) -> str:
        """`otherwise` follows a kind that it was never seen after."""
        for pair, texts in self.texts.items():
            if pair[1] == kind:
                otherwise = _if(f'eq $previous "{pair[0]}"', self._by_mode(texts), otherwise)
        return otherwise

    def _by_mode(self, texts: dict[Mode, str], depth: int = 0) -> str:
        if depth == len(_MODES):
            # As quoted strings, so that no character of the text can end the template or begin an action.
            actions = {_SYSTEM: "{{ $.System }}", _TOOL_LIST: self.tool_list}
            actions[datetime.date.today().isoformat()] = "{{ currentDate }}"
            parts = re.split(f"({'|'.join(actions)})", next(iter(texts.values())))
            return "".join(actions.get(part) or _quoted(part) for part in parts if part)
        sides = [{mode: text for mode, text in texts.items() if mode[depth] == side} for side in (True, False)]
        branches = [self._by_mode(side, depth + 1) for side in sides if side]
        return _if(_MODES[depth], branches[0], branches[-1])


def learn(probe: Probe, *, has_parser: bool) -> Layout | None:
    """The layout with calls and reasoning, or else without what the template renders by other rules."""
    for left_out in ("", "r", "n", "nr"):
        layout = _learn(probe, [kinds for kinds in _CONVERSATIONS if not set(kinds.lower()) & set(left_out)])
        if layout and "n" in left_out:
            return layout
        # By itself, Ollama parses only calls whose arguments are JSON.
        if layout and layout.tool_list and (has_parser or {*layout.texts["kv"].values()} <= {'": ', '":'}):
            return layout
    return None


def _learn(probe: Probe, conversations: list[str]) -> Layout | None:
    layout, has_tools = Layout({}, set(), ""), "n" in "".join(conversations)
    modes = [mode for mode in itertools.product((False, True), repeat=len(_MODES)) if has_tools or not mode[1]]
    found = []
    for kinds, mode in itertools.product(conversations, modes):
        if (text := probe.render(kinds, mode[0], mode[1], False if mode[2] else None)) is None:
            if kinds.lower().count("n") < 2 and "tQ" not in kinds:  # many refuse two calls, or an unanswered result
                return None
            continue
        layout.as_json |= set(re.findall(r'"Mark\d+([vtVT])Kram"', text))
        text = re.sub(r'"(Mark\d+[vtVT]Kram)"', r"\1", text)
        for indent in ("", "    ") if mode[1] else ():
            first, second = (re.escape(json.dumps(tool, indent=indent or None)) for tool in _TOOLS)
            if listed := re.search(f"{first}(.*){second}", text, re.DOTALL):
                between = "{{ range $index, $_ := $.Tools }}" + _if("$index", _quoted(listed[1]), "")
                layout.tool_list = between + _TOOL.replace("@", indent) + "{{ end }}"
                text = text.replace(listed[0], _TOOL_LIST)
        found.append((kinds, mode, text))
    # A template may leave out reasoning and comments, if it always does.
    kept = {*"qanktvQNKTV", *(_kind(mark) for *_, text in found for mark in _MARK.findall(text))}
    for kinds, mode, text in found:
        marks = [mark for mark in _marks(kinds) if _kind(mark) in kept]
        if _MARK.findall(text) != marks or _CALL_ID in text or _TOOL_NAME in text:
            return None
        order = "^" + "".join(_kind(mark) for mark in marks) + "$"
        for index, between in enumerate(_MARK.split(text)):
            if layout.texts.setdefault(order[index : index + 2], {}).setdefault(mode, between) != between:
                return None
    return layout


def _marks(kinds: str) -> list[str]:
    return [f"Mark{index}{kind}Kram" for index, kind in enumerate(kinds)]


def _kind(mark: str) -> str:
    return mark.removesuffix("Kram")[-1]


def _messages(kinds: str) -> list[dict[str, Any]]:
    marks, messages = iter(_marks(kinds)), []
    for turn in re.findall("q|t|[^qt]+", kinds.lower()):
        message: dict[str, Any] = {"role": {"q": "user", "t": "tool"}.get(turn, "assistant"), "content": ""}
        for kind, mark in zip(turn, marks, strict=False):
            if kind == "n":
                arguments: dict[str, str] = {}
                call = {"id": _CALL_ID, "type": "function", "function": {"name": mark, "arguments": arguments}}
                message.setdefault("tool_calls", []).append(call)
            elif kind == "k":
                key = mark
            elif kind == "v":
                arguments[key] = mark
            else:
                message |= dict.fromkeys(("reasoning_content", "thinking") if kind == "r" else ("content",), mark)
        messages.append(message)
    return messages


def _quoted(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _if(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + "\n{{- else }}" + otherwise + "{{ end }}"
