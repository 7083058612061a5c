import contextlib
import dataclasses

import pytest

from tinsmith.ops.attention import kernel

from support.runners import CPU, GPUS, OTHER_ISAS, REAL_GPUS, RUNNERS, name_of

_CUDA = [gpu for gpu in REAL_GPUS if gpu.name == "cuda"]
_AS_ON_METAL = [dataclasses.replace(gpu, name="cuda-as-on-metal") for gpu in _CUDA]
_AUTO = [dataclasses.replace(each, name=f"{each.name}-auto", backend="auto") for each in (CPU, *REAL_GPUS)]


def _activated(request):
    path = request.param
    with (
        path.active() if path in _AUTO else path.running("attention"),
        kernel.as_on_metal() if path in _AS_ON_METAL else contextlib.nullcontext(),
    ):
        yield path


_KERNELS = GPUS + _AS_ON_METAL
_CPUS = [CPU, *OTHER_ISAS]
_PORTABLE = [runner for runner in RUNNERS if runner.backend == "torch"]

# Every way a call can take; all but the emulator; a GPU's; the portable path. Each asserts that it was taken.
path = pytest.fixture(_activated, params=_AUTO + _PORTABLE + _CPUS + _KERNELS, ids=name_of, name="path")
quick_path = pytest.fixture(
    _activated, params=_AUTO + _PORTABLE + [CPU] + REAL_GPUS + _AS_ON_METAL, ids=name_of, name="quick_path"
)
kernel_path = pytest.fixture(_activated, params=_KERNELS, ids=name_of, name="kernel_path")
portable_path = pytest.fixture(_activated, params=_PORTABLE, ids=name_of, name="portable_path")
