import gc
import os
import sys
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

from tinsmith import allocators
from tinsmith.cli.parsing import as_flag
from tinsmith.errors import KernelFallbackWarning, as_keyword, spelling

from support.runners import GPUS, OTHER_ISAS, RUNNERS, Runner, name_of

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start: torch's sums depend on the count

# Inductor builds one kernel here. Precompiling its header, and trying out each instruction set, would take longer.
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# Full collections a tenth as often: each walks every module that was imported since the heap was frozen.
gc.set_threshold(*gc.get_threshold()[:2], 100)

if sys.platform == "darwin":
    # Or the tiny --memory-limit of one test would set the marks of MPS's allocator for all that follow it.
    os.environ.setdefault("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "1.7")
    os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "0.7")
    allocators._SET_BY_USER |= {allocators._HIGH, allocators._LOW}


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers again


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report leaks at exit


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Tests leave nothing in the user's cache, and find nothing there."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("TINSMITH_CACHE_DIR"):
            patch.setenv("TINSMITH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_silent_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", KernelFallbackWarning)
        yield


@pytest.fixture(autouse=True)
def _no_fp16_on_a_virtual_gpu(request):
    """That of GitHub's Macs. The self-tests of the fp16 kernels still run there, in `tinsmith doctor`."""
    values = getattr(request.node, "callspec", None) and request.node.callspec.params.values()
    is_on_mps = any(isinstance(each, Runner) and each.device.type == "mps" for each in values or ())
    if is_on_mps and any(each is torch.float16 for each in values) and "Paravirtual" in torch.backends.mps.get_name():
        pytest.skip("fp16 matmuls can be wrong on a virtual GPU")


@pytest.fixture(autouse=True)
def _spelling(request):
    """Users reach these packages only through the command, so their tests see its flags."""
    is_behind_command = request.path.parent.name in ("data", "diffusion", "export", "generation", "training")
    with spelling(as_flag if is_behind_command else as_keyword):
        yield


def _activated(request):
    with request.param.active():
        yield request.param


# Each back end and device of this machine; the same with every instruction set; those that run the GPU source.
runner = pytest.fixture(_activated, params=RUNNERS, ids=name_of, name="runner")
every_runner = pytest.fixture(_activated, params=RUNNERS + OTHER_ISAS, ids=name_of, name="every_runner")
gpu_runner = pytest.fixture(_activated, params=GPUS, ids=name_of, name="gpu_runner")
