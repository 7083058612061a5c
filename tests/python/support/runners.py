"""The ways to run an op on this machine. Tests take the `runner` fixture, and so run on each."""

import contextlib
import os
from dataclasses import dataclass
from unittest import mock

import torch

import tinsmith
from tinsmith.native import library


@dataclass(frozen=True)
class Runner:
    name: str
    device: torch.device
    backend: str
    counted_as: str | None  # whose launches show that a kernel ran; None on the portable path
    isa: str = ""

    @property
    def slow(self):
        """Whether long runs should be kept small."""
        return self.backend in ("emulator", "torch")

    @contextlib.contextmanager
    def active(self):
        with mock.patch.dict(os.environ, TINSMITH_CPU_ISA=self.isa), tinsmith.use_backend(self.backend):
            yield self

    def launches(self, op):
        kinds = [self.counted_as] if self.counted_as else ["cpu", "cuda", "metal"]
        return sum(library.ops()._launches(op, kind) for kind in kinds)

    @contextlib.contextmanager
    def running(self, *ops):
        """Runs the block here, and asserts that each op's kernel ran in it (on the portable path, that none did)."""
        before = [self.launches(op) for op in ops]
        with self.active():
            yield self
        for op, count in zip(ops, before, strict=True):
            assert (self.launches(op) > count) == (self.counted_as is not None), f"{op} took the wrong path"


_CPU = torch.device("cpu")
CPU = Runner("cpu", _CPU, "native", "cpu")
PORTABLE = Runner("portable", _CPU, "torch", None)
EMULATOR = Runner("emulator", _CPU, "emulator", "metal")
OTHER_ISAS = [Runner(isa, _CPU, "native", "cpu", isa) for isa in library.ops()._cpu_isas().split()[1:]]


def _gpus():
    if torch.backends.mps.is_available():
        yield Runner("mps", torch.device("mps"), "native", "metal")
    if torch.cuda.is_available() and torch.version.hip is None:
        yield Runner("cuda", torch.device("cuda"), "native", "cuda")


REAL_GPUS = list(_gpus())
DEVICES = ["cpu", *(gpu.name for gpu in REAL_GPUS)]
# Those that run the GPU source. CI must never lose the emulator unnoticed.
GPUS = REAL_GPUS + ([EMULATOR] if library.has_emulator() or (os.environ.get("CI") and not REAL_GPUS) else [])
RUNNERS = [CPU, PORTABLE, *GPUS, *(Runner(f"{gpu.name}-portable", gpu.device, "torch", None) for gpu in REAL_GPUS)]


def name_of(runner):
    return runner.name
