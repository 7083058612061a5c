"""What `tinsmith.patch` did."""

from collections import Counter
from dataclasses import dataclass

KINDS = ("attention", "rope", "rms_norm", "glu", "loss", "adapter")


@dataclass(frozen=True)
class Part:
    """One piece of a model that `patch` looked at."""

    kind: str
    module: str
    reason: str = ""  # why it was left


@dataclass(frozen=True)
class PatchReport:
    """The parts of a model that now run on Tinsmith's ops, and those that were left as they were.

    `str(report)` counts the fused parts by kind, and has a line for each reason and each note.

    Attributes:
        fused: The parts that were patched. Each has a `kind` ("attention", "rope", "rms_norm", "glu", "loss" or
            "adapter") and a `module`, which is its name in `model.named_modules()`.
        left: The parts that were not. Each also has a `reason`.
        notes: Advice about the model, such as that a cast has rounded its RoPE frequencies.
    """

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
