"""The errors and warnings that Tinsmith raises on purpose.

Library code never spells a flag. It names a setting in a `Phrase`, and the front end says how a setting is spelled:
as a keyword in Python, and as a flag in the command.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from string import Formatter


@dataclass(frozen=True)
class Setting:
    """An option by its Python name, such as `seq_len`, with a value if the text gives it one."""

    name: str
    value: object = None

    def __str__(self) -> str:
        return _spellings[-1](self)


def as_keyword(setting: Setting) -> str:
    return f"`{setting.name}`" if setting.value is None else f"`{setting.name}={setting.value!r}`"


_spellings: list[Callable[[Setting], str]] = [as_keyword]


@contextmanager
def spelling(spell: Callable[[Setting], str]) -> Iterator[None]:
    """Within the block, every thread spells settings with `spell`."""
    _spellings.append(spell)
    try:
        yield
    finally:
        _spellings.pop()


class Phrase:
    """Text that names settings, as in `Phrase("{} is damaged; give {model} another, or {method:lora}", path)`.

    A named field is a setting, and what follows its colon is the setting's value. An empty field takes the next of
    `values`, which may be a `Setting`, a `Phrase` or a `UsageError`. The template is a literal, never a user's text.
    """

    def __init__(self, template: str, /, *values: object) -> None:
        self.parts: list[str | Setting] = []
        remaining = iter(values)
        for text, name, spec, conversion in Formatter().parse(template):
            self.parts.append(text)
            if name is not None:
                value = Setting(name, spec or None) if name else next(remaining)
                value = value.phrase if isinstance(value, UsageError) else value
                if isinstance(value, Phrase | Setting):
                    self.parts += value.parts if isinstance(value, Phrase) else [value]
                else:
                    self.parts.append(format(Formatter().convert_field(value, conversion), spec or ""))

    @property
    def settings(self) -> list[str]:
        return [part.name for part in self.parts if isinstance(part, Setting)]

    def __bool__(self) -> bool:
        return any(self.parts)

    def __str__(self) -> str:
        return "".join(map(str, self.parts))


class UsageError(ValueError):
    """A mistake in an option or an input. The command prints it and exits 2.

    Attributes:
        cause: What is wrong. `str` gives its text.
        remedy: What to do about it. It is empty where the cause says enough.
        setting: The name of the option to change, or None.
    """

    def __init__(self, cause: "str | Phrase", remedy: "str | Phrase" = "") -> None:
        self.cause, self.remedy = Phrase("{}", cause), Phrase("{}", remedy)
        super().__init__(str(self))

    @property
    def setting(self) -> str | None:
        return next(iter(self.remedy.settings + self.cause.settings), None)

    @property
    def phrase(self) -> Phrase:
        return Phrase("{}; {}", self.cause, self.remedy) if self.remedy else self.cause

    def __str__(self) -> str:
        return str(self.phrase)


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """For a caller that takes a setting under another name: `renaming(model="base")` has errors name `base`."""
    try:
        yield
    except UsageError as error:
        for phrase in (error.cause, error.remedy):
            phrase.parts = [
                replace(part, name=names.get(part.name, part.name)) if isinstance(part, Setting) else part
                for part in phrase.parts
            ]
        error.args = (str(error),)
        raise


class KernelUnavailableError(RuntimeError):
    """The `native` back end was asked for, and has no working kernel for the call."""


class KernelFallbackWarning(RuntimeWarning):
    """A kernel failed to compile or failed its self-test, so its op takes the portable path."""


class NonFiniteGradientWarning(RuntimeWarning):
    """A gradient held NaN or infinity."""


def missing_extra(purpose: str | Setting, package: str, extra: str) -> UsageError:
    cause = Phrase("{} needs the {} package", purpose, package)
    return UsageError(cause, f"install it with: pip install 'tinsmith[{extra}]'")
