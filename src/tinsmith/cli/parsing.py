"""argparse, with a mistake told in one line that says what was probably meant."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from tinsmith.errors import Setting, UsageError
from tinsmith.messages import note

USAGE_STATUS = 2
_DASHES = "-\N{EN DASH}\N{EM DASH}"  # macOS and word processors make a long one of two hyphens
# What other trainers call an option, where the spelling leads nowhere, or astray.
_KNOWN_AS = {
    "method": ("lora", "qlora", "lokr", "full", "use-lora", "use-peft", "fine-tune-type", "finetuning-type"),
    "rank": ("r", "lora-r", "lora-rank", "lora-dim", "network-dim"),
    "alpha": ("lora-alpha", "network-alpha"),
    "target-layers": ("target-modules", "lora-target", "lora-target-modules"),
    "quantize": ("qlora", "4bit", "8bit", "load-in-4bit", "load-in-8bit", "quantization-bit"),
    "steps": ("iters", "max-steps", "max-train-steps"),
    "seq-len": ("max-length", "max-seq-length", "cutoff-len", "block-size"),
    "patience": ("early-stopping", "early-stopping-patience"),
    "eval-every": ("eval-steps", "steps-per-eval"),
    "save-every": ("save-steps", "checkpointing-steps"),
    "keep-checkpoints": ("save-total-limit",),
    "activation-checkpointing": ("gradient-checkpointing", "grad-checkpoint"),
    "dtype": ("bf16", "fp16", "mixed-precision"),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_flag(setting: Setting) -> str:
    """How the command spells a setting."""
    return flag(setting.name) + ("" if setting.value is None else f" {setting.value}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.endswith("required: RUN_DIR"):  # export's --model is the base, and not the run as elsewhere
            message += self._advice("--model")
        # argparse would print the usage first, which for `finetune` is a screenful.
        self.exit(USAGE_STATUS, f"tinsmith: error: {message} (see `{self.prog} --help`)\n")

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def spell(self, setting: Setting) -> str:
        """As a flag, unless this command takes the setting as a bare argument."""
        bare = {action.dest: action.metavar for action in self._actions if not action.option_strings}
        return str(bare.get(setting.name) or as_flag(setting))

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        self._refuse_unknown_flags(words)
        arguments, strays = self.parse_known_args(words)
        if strays and strays[0].startswith(tuple(_DASHES)):
            self.error(f"there is no option {strays[0]}{suggestion(strays[0], self.flags)}")
        if strays:
            self.error(f"no option takes {strays[0]!r}; put its option before it, or quotes around a value with spaces")
        given = [word.partition("=")[0] for word in words]
        if isinstance(getattr(arguments, "data", None), Path) and given.count("--data") > 1:
            note(f"warning: only the last --data counts, {arguments.data}; put several files in a folder")
        return arguments

    def _refuse_unknown_flags(self, words: Sequence[str]) -> None:
        """Before parsing, or a mistyped `--model` would be reported as a missing one."""
        if any(action.nargs == argparse.REMAINDER for action in self._actions):
            return  # the flags are another program's
        for word in words:
            if word in ("--", "-h", "--help"):
                return
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in self.flags and " " not in word:
                self.error(f"there is no option {flag}{self._advice(flag)}")

    def _advice(self, flag: str) -> str:
        bare = [action.metavar for action in self._actions if not action.option_strings and action.required]
        if bare and flag in ("--data", "--model"):  # as other commands have it
            return f"; write `{self.prog} {bare[0]}`"
        return suggestion(flag, self.flags)


def require_utf8(what: str, *texts: str | None) -> None:
    """Python hands on an argument's other bytes as surrogates, which no tokenizer takes."""
    try:
        "".join(filter(None, texts)).encode()
    except UnicodeEncodeError:
        raise UsageError(f"{what} holds bytes that are not UTF-8", "convert the text") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Ends a message about an unknown word, if a known one is like it."""
    names = {name.lstrip("-"): name for name in known}
    wanted = word.lstrip(_DASHES).replace("_", "-").lower()
    parts = wanted.split("-")
    initials = "".join(part[:1] for part in parts)
    close = (
        [name for name, others in _KNOWN_AS.items() if wanted in others and name in names]
        or difflib.get_close_matches(wanted, names, n=1, cutoff=0.8)
        or [name for name in names if _shortens(name.split("-"), parts) or (len(parts) > 1 and name == initials)]
        or [name for name in names if _shortens(parts, name.split("-"))]
        or difflib.get_close_matches(wanted, names, n=1, cutoff=0.7)
    )
    return f"; did you mean {' or '.join(names[name] for name in close)}?" if close else ""


def _shortens(short: Sequence[str], long: Sequence[str]) -> bool:
    """Whether each word of `short` begins a word of `long`, in order: grad-accum, gradient-accumulation-steps."""
    rest = iter(long)
    return all(len(part) > 2 and any(word.startswith(part) for word in rest) for part in short)
