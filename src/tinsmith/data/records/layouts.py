"""Which fields of a record hold its text, its prompt and answer, or its conversation."""

import functools
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tinsmith.data.errors import RecordError, WrongKindError, show
from tinsmith.data.options import DataOptions
from tinsmith.errors import Phrase, Setting

# Of several in one record, the first named here is taken. Each name may be in the plural too.
_MESSAGES = ("messages", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "input", "problem", "user", "human")
_COMPLETIONS = ("completion", "output", "response", "solution", "answer", "target", "assistant")
_TEXTS = ("text",)
_SYSTEMS = ("system", "systemprompt")
_ROLES = ("role", "from", "speaker", "sender", "author")
_TOOLS = ("tools", "functions")
_REASONINGS = ("reasoningcontent", "reasoning", "thinking", "cot", "complexcot", "chainofthought")
_HISTORIES = ("history", "chathistory")
NEVER_SHOWN = ("video", "audio")
# These belong to an example too. A record is refused if its kind has no place for one.
_BELONGING = ("instruction", "context", "passage", "document", "image", "choices", *_HISTORIES, *_REASONINGS)
# All of these that a record has follow its prompt.
_CONTEXTS = ("input", "context")
_FURTHER_PROMPTS = ("prompt", "question", "query", "problem", "passage", "text")
_CHOICE = re.compile(r"(?:choice|option|op|answer)?([a-j])|(?:choice|option)(\d)")
PREFERENCE = re.compile(
    r"(response|output|answer|completion|)(chosen|rejected|(non)?preferred)(response|output|answer|completion|)|ktotag"
)
_SHOWN_KEYS = 200  # characters
FIELD_OPTIONS = Phrase("{text_field}, {prompt_field} with {completion_field}, or {messages_field}")


@dataclass(frozen=True, eq=False)
class Layout:
    """Each field is a key as the record spells it. `answer` is the text, the completion or the messages."""

    kind: str  # "text", "pair" or "messages"
    answer: str
    prompts: tuple[str, ...] = ()
    system: str | None = None
    tools: str | None = None
    further: tuple[str, ...] = ()  # those of `prompts` that may only repeat the others
    choices: tuple[str, ...] = ()  # a field that lists them, or a field for each
    history: str | None = None
    reasoning: str | None = None
    reply: str | None = None  # the answer to messages that end without one
    label: str | None = None  # which is not trained on
    role: str | None = None  # which may show that a text is one message of a conversation
    weight: str | None = None  # of the record; at 0 it is not trained on
    strays: tuple[str, ...] = ()  # which belong to the example, and have no place in it
    is_named: bool = False  # by the user
    rejected: str | None = None  # the worse of a pair's answers
    verdict: str | None = None  # which says whether the answer is good

    @functools.cached_property
    def used(self) -> tuple[str, ...]:
        keys = (self.system, self.history, *self.prompts, *self.choices, self.reasoning, self.answer, self.reply)
        return tuple(key for key in (*keys, self.tools, self.rejected, self.verdict) if key is not None)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it holds as it is, whatever a record's values are."""
        single = (self.label, self.role, self.system, self.reasoning, self.reply)
        return not any((*single, self.further, self.choices, self.strays))

    @functools.cached_property
    def is_bare_pair(self) -> bool:
        """Whether it has only a prompt, perhaps a context, and an answer."""
        return self.kind == "pair" and len(self.used) - 1 == len(self.prompts) <= 2 and self.weight is None

    @functools.cached_property
    def continues_prompt(self) -> bool:
        """A "completion" follows its "prompt" as it stands; any other answer needs something between the two."""
        names = [plain_name(key) for key in self.used if key not in (self.rejected, self.verdict)]
        return names in (["prompt", "completion"], ["prompt", "chosen"])[: 2 if self.rejected else 1]

    @functools.cached_property
    def description(self) -> str:
        answer = listed((self.reasoning, self.answer, self.reply))
        answer += f", preferred to {show(self.rejected)}" if self.rejected else ""
        answer += f", judged by {show(self.verdict)}" if self.verdict else ""
        if self.kind == "pair":
            return f"prompts from {listed((self.history, *self.prompts, *self.choices))}, answers from {answer}"
        return f"{'text' if self.kind == 'text' else 'conversations'} from {answer}"

    @property
    def settings(self) -> Phrase:
        """The options that name these fields, quoted for a shell."""
        answer, prompts = shlex.quote(self.answer), shlex.quote(",".join((*self.prompts, *self.choices)))
        if self.kind != "pair":
            return Phrase("{}", Setting(f"{self.kind}_field", answer))
        return Phrase("{} {}", Setting("prompt_field", prompts), Setting("completion_field", answer))

    @functools.lru_cache(maxsize=64)  # noqa: B019 (`layouts_of` keeps them alive anyway)
    def without(self, keys: tuple[str, ...]) -> "Layout":
        """For a record in which these fields turn out to be no part of the example."""
        lists = (self.prompts, self.further, self.choices)
        prompts, further, choices = (tuple(key for key in each if key not in keys) for each in lists)
        gone: dict[str, Any] = {name: None for name in ("system", "reasoning", "reply") if getattr(self, name) in keys}
        return replace(self, prompts=prompts, further=further, choices=choices, **gone)


def listed(keys: Iterable[str | None]) -> str:
    return " and ".join(show(key) for key in keys if key is not None)


def plain_name(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", name.lower())


def is_message(keys: Iterable[str]) -> bool:
    names = set(map(plain_name, keys))
    if isinstance(keys, dict) and keys.get("type") in ("system", "human", "ai"):  # as LangChain writes one
        return "content" in names
    return bool(names & set(_ROLES[:3]) and names & {"content", "value", "text", "toolcalls"})


def likely_names(options: DataOptions) -> set[str]:
    """The plain names that could be read."""
    given = [options.text_field, options.messages_field, options.completion_field, options.prompt_field]
    names = {plain_name(part) for name in given if name for part in (name, *name.split(","))}
    usual = _with_plurals((*_MESSAGES, *_PROMPTS, *_COMPLETIONS, *_CONTEXTS, *_SYSTEMS, *_TEXTS))
    return names or {*usual, "chosen", "rejected"}


@functools.lru_cache(maxsize=64)
def layouts_of(keys: tuple[str, ...], options: DataOptions) -> list[Layout]:
    """The ways to read a record with these keys, the likeliest first."""
    spelled = {plain_name(key): key for key in reversed(keys)}

    def present(*names: str) -> list[str]:
        return [spelled[name] for name in _with_plurals(names) if name in spelled]

    def first(*names: str) -> str | None:
        return next(iter(present(*names)), None)

    system, tools, label = first(*_SYSTEMS), first(*_TOOLS), spelled.get("label")
    if named := _named_layout(keys, spelled, options, system, tools):
        return [replace(named, is_named=True, label=None if label in named.used or named.kind == "text" else label)]
    if marks := [key for key in keys if PREFERENCE.fullmatch(plain_name(key))]:
        raise preference_error(f"it has {listed(marks)}")

    prompts, completion = present(*_PROMPTS), first(*_COMPLETIONS)
    found = [Layout("messages", key, (), system, tools, reply=completion, label=label) for key in present(*_MESSAGES)]
    if prompts and completion:
        sure = list(dict.fromkeys([prompts[0], *present(*_CONTEXTS)]))
        # Beside Alpaca's "input", a "text" is the whole example again.
        further = [key for key in present(*_FURTHER_PROMPTS[: -1 if "input" in spelled else None]) if key not in sure]
        lettered = [key for key in keys if _CHOICE.fullmatch(plain_name(key))]
        choices = present("choices", "options")[:1] or (lettered if _count_up(lettered) else [])
        parts = tuple(further), tuple(choices), first(*_HISTORIES), first(*_REASONINGS)
        found.append(Layout("pair", completion, (*sure, *further), system, tools, *parts, label=label))
    found += [Layout("text", spelled[name], role=first(*_ROLES)) for name in _TEXTS if name in spelled]
    if not found and is_message(keys):
        raise single_message_error()
    if not found:
        lack = 'with no "text", no "messages", and no prompt beside an answer'
        remedy = Phrase("add what is missing (a table needs a header), or name the fields with {}", FIELD_OPTIONS)
        raise RecordError(f"the fields are {show(keys, _SHOWN_KEYS)}, {lack}", remedy)
    # Beside a text alone, only choices show that it is a question.
    belonging = {kind: present(*_BELONGING, *NEVER_SHOWN) for kind in ("pair", "messages")} | {
        "text": present("choices")
    }
    strays = [tuple(key for key in belonging[each.kind] if key not in each.used) for each in found]
    return [
        replace(each, weight=spelled.get("weight") if each.kind != "text" else None, strays=own)
        for each, own in zip(found, strays, strict=True)
    ]


def preference_error(sign: str) -> WrongKindError:
    remedy = Phrase(
        "give {objective} dpo for pairs or kto for labels; or keep only the good answers, or name their field with "
        "{prompt_field} and {completion_field}"
    )
    return WrongKindError(f"this is preference data ({sign}), where answers to imitate are expected", remedy)


def single_message_error(otherwise: str | Phrase = "") -> WrongKindError:
    remedy = Phrase('put each conversation into a record: {{"messages": [...]}}{}', otherwise)
    return WrongKindError("this is a single message", remedy)


def _named_layout(
    keys: tuple[str, ...], spelled: dict[str, str], options: DataOptions, system: str | None, tools: str | None
) -> Layout | None:
    def named(name: str) -> str:
        if name not in keys and plain_name(name) not in spelled:
            raise RecordError(f"there is no field {show(name)}, only {show(keys, _SHOWN_KEYS)}", "check its name")
        return name if name in keys else spelled[plain_name(name)]

    if options.text_field:
        return Layout("text", named(options.text_field))
    if options.messages_field:
        return Layout("messages", named(options.messages_field), (), system, tools)
    if not (options.prompt_field and options.completion_field):
        return None
    parts = [options.prompt_field] if options.prompt_field in keys else options.prompt_field.split(",")
    *prompts, answer = fields = [*map(named, parts), named(options.completion_field)]
    choices = [key for key in prompts[1:] if plain_name(key) in ("choices", "options")][:1]
    prompts = [key for key in prompts if key not in choices]
    system = None if system in fields else system
    return Layout("pair", answer, tuple(prompts), system, tools, choices=tuple(choices))


def _with_plurals(names: Iterable[str]) -> list[str]:
    return [each for name in names for each in (name, "queries" if name == "query" else f"{name}s")]


def _count_up(keys: list[str]) -> bool:
    """Whether they are a, b and so on, or 1, 2. Two bare letters may as well be the terms of a sum."""
    marks = "".join(plain_name(key)[-1] for key in keys)
    fewest = 3 if marks == plain_name("".join(keys)) else 2
    return len(marks) >= fewest and any(series.startswith(marks) for series in ("abcdefghij", "123456789"))
