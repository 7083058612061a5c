"""Which fields of a record hold its text, its prompt and answer, or its conversation."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tinsmith.data.conversations import RecordError, show
from tinsmith.data.options import DataOptions

# Of several in one record, the first named here is taken.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "input", "inputs", "problem", "user", "human")
_COMPLETIONS = ("completion", "output", "response", "solution", "answer", "target", "targets", "assistant")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_TEXTS = ("text",)
_SHOWN_CHARACTERS = 200
FIELD_OPTIONS = "--text-field, --prompt-field with --completion-field, or --messages-field"


@dataclass(frozen=True)
class Layout:
    """Each field is a key as the record spells it. `answer` is the text, the completion or the messages."""

    kind: str  # "text", "pair" or "messages"
    answer: str
    prompts: tuple[str, ...] = ()
    system: str | None = None
    tools: str | None = None

    @functools.cached_property
    def used(self) -> tuple[str, ...]:
        return tuple(key for key in (self.system, *self.prompts, self.answer, self.tools) if key is not None)

    @functools.cached_property
    def continues_prompt(self) -> bool:
        """A "completion" follows its "prompt" as it stands; any other answer needs something between the two."""
        return [*map(plain_name, self.used)] == ["prompt", "completion"]

    @functools.cached_property
    def description(self) -> str:
        answer = show(self.answer)
        if self.kind == "pair":
            return f"prompts from {' and '.join(map(show, self.prompts))}, answers from {answer}"
        return f"{'text' if self.kind == 'text' else 'conversations'} from {answer}"


def plain_name(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", name.lower())


def is_message(keys: Iterable[str]) -> bool:
    names = set(map(plain_name, keys))
    return bool(names & {"role", "from", "speaker"} and names & {"content", "value", "text", "toolcalls"})


def likely_names(options: DataOptions) -> list[str]:
    """The names that could be read; they tell a table's header from a title above it."""
    given = [options.text_field, options.messages_field, options.completion_field, options.prompt_field]
    names = [part for name in given if name for part in (name, *name.split(","))]
    return names or [*_MESSAGES, *_PROMPTS, *_COMPLETIONS, *_CONTEXTS, *_SYSTEMS, *_TEXTS]


@functools.lru_cache(maxsize=16)
def layouts_of(keys: tuple[str, ...], options: DataOptions) -> list[Layout]:
    """The ways to read a record with these keys, the likeliest first."""
    spelled = {plain_name(key): key for key in reversed(keys)}

    def present(names: tuple[str, ...]) -> list[str]:
        return [spelled[plain] for name in names if (plain := plain_name(name)) in spelled]

    def named(name: str) -> str:
        if name not in keys and not present((name,)):
            raise RecordError(f"there is no field {show(name)}, only {show(keys, _SHOWN_CHARACTERS)}; check its name")
        return name if name in keys else present((name,))[0]

    system, tools = (next(iter(present(names)), None) for names in (_SYSTEMS, ("tools",)))
    if options.text_field:
        return [Layout("text", named(options.text_field))]
    if options.messages_field:
        return [Layout("messages", named(options.messages_field), (), system, tools)]
    if options.prompt_field and options.completion_field:
        parts = [options.prompt_field] if options.prompt_field in keys else options.prompt_field.split(",")
        fields = [*map(named, parts), named(options.completion_field)]
        return [Layout("pair", fields[-1], tuple(fields[:-1]), None if system in fields else system)]

    found = [Layout("messages", key, (), system, tools) for key in present(_MESSAGES)]
    prompts, completions = present(_PROMPTS), present(_COMPLETIONS)
    if prompts and completions:
        found.append(
            Layout("pair", completions[0], tuple(dict.fromkeys([prompts[0], *present(_CONTEXTS)])), system, tools)
        )
    found += [Layout("text", key) for key in present(_TEXTS)]
    if not found and is_message(keys):
        raise RecordError('this is a single message; put each conversation into a record: {"messages": [...]}')
    if not found:
        raise RecordError(
            f'the fields are {show(keys, _SHOWN_CHARACTERS)}, with no "text", no "messages", and no prompt beside an '
            f"answer; add what is missing (a table needs a header), or name the fields with {FIELD_OPTIONS}"
        )
    return found
