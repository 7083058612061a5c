"""What an audit found."""

import dataclasses
from typing import Literal, NamedTuple, TypeVar

from tinsmith.audit.sites import Site

Kind = Literal[
    "missing-op",
    "float64",
    "float8",
    "complex",
    "dtype",
    "mixed-dtypes",
    "arguments",
    "too-large",
    "long-sum",
    "stored-scores",
]
# These describe a tensor, so every op that touches it would repeat them: one finding a line is enough.
_ONCE_A_LINE: tuple[Kind, ...] = ("float64", "float8", "too-large")
_Key = TypeVar("_Key")


class Problem(NamedTuple):
    """A rule's verdict on one call."""

    kind: Kind
    message: str
    remedy: str


@dataclasses.dataclass(frozen=True)
class Finding:
    """A problem at one line of the user's code. `library` is the `file:line` inside a library, if the op ran there."""

    kind: Kind
    op: str
    file: str
    line: int
    library: str | None
    message: str
    remedy: str
    count: int

    def __str__(self) -> str:
        times = f" ({self.count:,} times)" if self.count > 1 else ""
        lines = [f"{self.file}:{self.line}: {self.kind}: {self.op}{times}", self.message]
        if self.library is not None:
            lines.append(f"in {self.library}")
        return "\n    ".join([*lines, f"remedy: {self.remedy}"])


class Report:
    """The findings so far, in order of first appearance. `str(report)` is the text that the command prints."""

    def __init__(self, gaps: list[str]) -> None:
        self._gaps = gaps
        # The key's first field says whether the op was unplaced: see `Place.UNPLACED`.
        self._entries: dict[tuple[bool, Kind, str, Site], Finding] = {}
        self._op_counts = {False: 0, True: 0}
        self._script_names_mps = False

    @property
    def findings(self) -> list[Finding]:
        merged: dict[tuple[Kind, str, Site], Finding] = {}
        for (unplaced, kind, op, site), finding in self._entries.copy().items():
            if not (unplaced and self._script_names_mps):
                _merge(merged, (kind, op, site), finding)
        return list(merged.values())

    def __str__(self) -> str:
        findings = self.findings
        ops = self._op_counts[False] + (0 if self._script_names_mps else self._op_counts[True])
        summary = f"{_counted(len(findings), 'finding')} in {_counted(ops, 'op')} that would run on MPS."
        return "\n\n".join([*map(str, findings), *(f"note: {gap}" for gap in self._gaps), summary])

    # pytest shows an assertion's message by its repr.
    __repr__ = __str__

    def _add(self, problem: Problem, op: str, site: Site, *, unplaced: bool) -> None:
        finding = Finding(problem.kind, op, site.file, site.line, site.library, problem.message, problem.remedy, 1)
        _merge(self._entries, (unplaced, problem.kind, "" if problem.kind in _ONCE_A_LINE else op, site), finding)


def _merge(findings: dict[_Key, Finding], key: _Key, finding: Finding) -> None:
    first = findings.get(key)
    findings[key] = finding if first is None else dataclasses.replace(first, count=first.count + finding.count)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
