"""What `tinsmith.patch` did."""

from collections import Counter
from dataclasses import dataclass

KINDS = ("attention", "rope", "rms_norm", "glu", "loss", "adapter")


@dataclass(frozen=True)
class Part:
    kind: str  # one of KINDS
    module: str  # as `named_modules` names it
    reason: str = ""  # why it was left


@dataclass(frozen=True)
class PatchReport:
    """The parts of a model that now run on Tinsmith's ops, and those that were left as they were."""

    fused: tuple[Part, ...]
    left: tuple[Part, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        counts = Counter(part.kind for part in self.fused)
        lines = ["fused: " + (", ".join(f"{kind} ({counts[kind]})" for kind in KINDS if counts[kind]) or "nothing")]
        alike: dict[tuple[str, str], list[str]] = {}
        for part in self.left:
            alike.setdefault((part.kind, part.reason), []).append(part.module or "the model")
        for (kind, reason), (first, *others) in alike.items():
            lines.append(f"left: {kind} in {first}{f' and {len(others)} more' if others else ''}: {reason}")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])
