"""The C++ library that reads files and keeps tokens. It links no torch; csrc/data/c_api.cpp is its other half."""

import ctypes
import functools
import os
import sys
import weakref
from pathlib import Path
from typing import Any

import tinsmith
from tinsmith.errors import KernelUnavailableError

_NAME = "libtinsmith_data.dylib" if sys.platform == "darwin" else "libtinsmith_data.so"
_Word = ctypes.c_int64
_Pair = ctypes.c_uint64 * 2
_Argument = int | bytes | ctypes.Structure | ctypes.Array[ctypes.c_int32]


class InputError(ValueError):
    """A mistake in a file. Whoever catches it knows which file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class RecordTooLargeError(InputError):
    pass


class UnusableStoreError(OSError):
    """A token store that is damaged, or of another version."""


class View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", _Word))

    def copy(self) -> bytes:
        return ctypes.string_at(self.data, self.size)


class Origin(ctypes.Structure):
    _fields_ = (("file", _Word), ("line", _Word))


class StoreFacts(ctypes.Structure):
    _fields_ = (
        *((name, _Pair) for name in ("sizes", "longest", "fingerprint")),
        *(("targets", _Word), ("largest_token", _Word), ("summary", View)),
    )


class BatchFacts(ctypes.Structure):
    _fields_ = (
        *((name, _Word) for name in ("rows", "width", "inputs", "targets")),
        *((name, View) for name in ("values", "places", "labels")),
    )


class _Outcome(ctypes.Structure):
    _fields_ = (("failure", _Word), ("detail", _Word), ("message", ctypes.c_char * 1024))

    def error(self) -> Exception:
        message = self.message.decode(errors="replace")
        in_the_order_of_failure: list[Exception] = [
            InputError(self.detail, message),
            RecordTooLargeError(self.detail, message),
            OSError(self.detail, os.strerror(self.detail % 2**31)),
            *(kind(message) for kind in (UnusableStoreError, MemoryError, IndexError, ValueError)),
        ]
        return in_the_order_of_failure[int(self.failure) - 1]


@functools.cache
def _function(name: str) -> Any:
    # An editable install spreads the package over two folders.
    path = next((path for folder in tinsmith.__path__ if (path := Path(folder, _NAME)).is_file()), None)
    if path is None:
        raise KernelUnavailableError("Tinsmith's C++ library for data has not been built; install the package with pip")
    try:
        function = ctypes.CDLL(str(path))[f"tinsmith_{name}"]
    except (OSError, AttributeError) as error:
        raise KernelUnavailableError(f"Tinsmith's C++ library for data does not load: {error}") from error
    function.restype = _Word
    return function


def call(name: str, *arguments: _Argument) -> int:
    """Every integer and address is 64 bits wide, and a structure is passed by its address."""
    outcome = _Outcome()
    passed = [
        _Word(each) if isinstance(each, int) else ctypes.byref(each) if isinstance(each, ctypes.Structure) else each
        for each in (outcome, *arguments)
    ]
    result: int = _function(name)(*passed)
    if outcome.failure:
        raise outcome.error()
    return result


def optional_token(token: int | None) -> int:
    return -1 if token is None else token


class Handle:
    """A reader, a writer or a store, which lives as long as this does."""

    def __init__(self, kind: str, *arguments: _Argument) -> None:
        self._kind = kind
        self._address = call(f"{kind}_open", *arguments)
        weakref.finalize(self, call, f"{kind}_close", self._address)

    def call(self, method: str, *arguments: _Argument) -> int:
        return call(f"{self._kind}_{method}", self._address, *arguments)
