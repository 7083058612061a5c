"""Sizes of memory and of files, as people write and read them. This module is light."""

import re

from tinsmith.errors import Phrase, Setting, UsageError

GIB = 1 << 30
MIB = 1 << 20
# Memory is sold in powers of two: a "32 GB" Mac has 32 GiB.
_UNITS = {"m": MIB, "g": GIB, "t": GIB << 10}
_DISK_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6}
_SIZE = re.compile(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*(?:([mgt])(?:i?b)?)?\s*", re.IGNORECASE)


def parse_size(text: str, option: Setting) -> int:
    """A bare number counts gigabytes."""
    match = _SIZE.fullmatch(text)
    size = int(float(match[1]) * _UNITS[(match[2] or "g").lower()]) if match else 0
    if size < 1:
        raise UsageError(Phrase("{} must be a size above 0, such as 32GB, not {!r}", option, text))
    return size


def show_size(size: int) -> str:
    if size >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / MIB:,.0f} MiB" if size >= 10 * MIB else f"{size / MIB:.2f} MiB"


def disk_size(size: float) -> str:
    unit = next((unit for unit, least in _DISK_UNITS.items() if size >= least), "MB")
    return f"{size / _DISK_UNITS[unit]:,.1f} {unit}"
