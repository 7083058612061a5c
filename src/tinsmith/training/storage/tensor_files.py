"""Writing and hashing a checkpoint's tensors, in several threads."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

from torch import Tensor

from tinsmith.models.files.tensor_files import chunks, save_tensors
from tinsmith.runs.written import THREADS

_FILE_BYTES = 512 << 20


def write_tensors(
    folder: Path, stem: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """Write safetensors files. Return each tensor's file, and each file's SHA-256."""
    files: dict[str, dict[str, Tensor]] = {}
    size = 0
    # The widest first, so that each is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        files.setdefault(f"{stem}-{size // _FILE_BYTES:04d}.safetensors", {})[name] = tensor
        size += tensor.nbytes
    with ThreadPoolExecutor(THREADS) as pool:
        digests = pool.map(save_tensors, files.values(), [folder / file for file in files], repeat(metadata))
        return {name: file for file in files for name in files[file]}, dict(zip(files, digests, strict=True))


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Of the names and the bytes, whatever the device."""

    def hashed(name: str) -> bytes:
        digest = hashlib.sha256(name.encode())
        for chunk in chunks(tensors[name]):
            digest.update(chunk)
        return digest.digest()

    with ThreadPoolExecutor(THREADS) as pool:
        return hashlib.sha256(b"".join(pool.map(hashed, sorted(tensors)))).hexdigest()
