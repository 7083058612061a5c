"""A digest of the tensors in safetensors files, by which an adapter knows the model that it was trained on."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_LENGTH_BYTES = 8  # a file begins with the length of its header
_READ_BYTES = 1 << 20
_THREADS = 4


def fingerprint(files: Iterable[Path]) -> str:
    """Of each tensor's name, dtype, shape and bytes, however the tensors are spread over the files.

    It is part of the adapter record's format. It tells accidents, not forgeries, so the bytes go through CRC-32,
    which keeps up with a disk.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        lines = sorted(line for path in files for line in _describe(path, pool))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _describe(path: Path, pool: ThreadPoolExecutor) -> list[str]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        header.pop("__metadata__", None)
        start = file.tell()

        def line(key: str, entry: dict[str, Any]) -> str:
            (begin, end), checksum = entry["data_offsets"], 0
            for offset in range(begin, end, _READ_BYTES):
                checksum = zlib.crc32(os.pread(file.fileno(), min(_READ_BYTES, end - offset), start + offset), checksum)
            return f"{key} {entry['dtype']} {'x'.join(map(str, entry['shape']))} {checksum:08x}\n"

        return list(pool.map(line, header, header.values()))
