"""Choosing a device, and the few facts about it that differ between MPS, CUDA and the CPU."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch

from tinsmith import split_k
from tinsmith.errors import Phrase, UsageError

# M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at the value that it rises to by itself unless the first is set.
_GLIBC_THRESHOLDS = {-1: 2**31 - 1, -3: 32 << 20}
_FIRST_CUDA_MAJOR_WITH_BF16 = 8  # Ampere
_DARWIN_OF_MACOS_14 = "23."
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# oneDNN's names for the instruction sets that lack bf16 matmuls. Capped at AVX512_CORE it still claims to support
# bf16, by an emulation that is about three times slower than fp32.
_ONEDNN_CAPS_WITHOUT_BF16 = frozenset(
    {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI"}
)


def device(name: str | torch.device | None = None) -> torch.device:
    """Return the best device of this machine (MPS, else CUDA, else the CPU), or check a named one.

    Args:
        name: Such as "mps", "cuda:1" or "cpu".

    Raises:
        UsageError: This machine has no such device. The message lists those that it has. Or it is a Mac whose GPU this
            torch cannot use, and the CPU was not named.
    """
    split_k.enable()
    if (name is None or str(name).startswith("mps")) and (cause := why_torch_lacks_mps()):
        remedy = "run pip install 'torch==2.14.*', or update macOS; or give {device:cpu}, which is far slower"
        raise UsageError(cause, Phrase(remedy))
    if name is None:
        return torch.device(available_devices()[0].type)
    choices = ", ".join(map(str, available_devices()))
    try:
        named = torch.device(name)
    except RuntimeError:
        raise UsageError(f"{name!r} is not a device name", f"this machine has: {choices}") from None
    # torch keeps an index in eight bits, and so reads "cuda:256" as "cuda:0".
    if (isinstance(name, str) and str(named) != name) or not _is_present(named):
        raise UsageError(f"torch cannot use device {str(name)!r} here", f"this machine has: {choices}")
    return named


def why_torch_lacks_mps() -> str | None:
    """On macOS 14, a newer torch installs without complaint, and then finds no GPU."""
    is_macos_14 = platform.system() == "Darwin" and platform.release().startswith(_DARWIN_OF_MACOS_14)
    if is_macos_14 and torch.__version__ >= "2.15.dev0":  # torch's version compares as a version
        return f"torch {torch.__version__} needs macOS 15 to use the GPU, and this Mac has macOS 14"
    return None


def available_devices() -> list[torch.device]:
    """Every device that training can use, best first."""
    found = [torch.device("mps")] if torch.backends.mps.is_available() and not why_torch_lacks_mps() else []
    if torch.cuda.is_available():
        found += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [*found, torch.device("cpu")]


def _is_present(named: torch.device) -> bool:
    if any((found.type, found.index or 0) == (named.type, named.index or 0) for found in available_devices()):
        return True
    # Other accelerators (XPU, say) are never picked unasked, but the portable path runs on them.
    other = torch.accelerator.current_accelerator(check_available=True)
    return other is not None and other.type == named.type and 0 <= (named.index or 0) < torch.accelerator.device_count()


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 matmuls keep up with fp32 ones. Where they are emulated, they are many times slower."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= _FIRST_CUDA_MAJOR_WITH_BF16
    if device.type == "cpu":
        return _cpu_has_fast_bf16()
    return device.type == "mps"


def _cpu_has_fast_bf16() -> bool:
    # torch's only fast bf16 matmuls on a CPU are oneDNN's, whatever instructions the CPU has.
    onednn = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    if platform.machine().lower() in ("aarch64", "arm64"):
        return True  # there, the answer above is whether the CPU has the BF16 extension
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    if cap.upper() in _ONEDNN_CAPS_WITHOUT_BF16 or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def memory_in_use(device: torch.device) -> int:
    """Bytes that this process holds on the device, its allocator's cache included."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return int(psutil.Process().memory_info().rss)


def usable_memory(device: torch.device) -> int:
    """Bytes that a run can hope for. On a Mac that is Metal's recommended working set, well short of all memory."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min(int(psutil.virtual_memory().total), _container_limit())


def _container_limit() -> int:
    """Past it, Linux kills the process without a word."""
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            return int(path.read_text())
    return sys.maxsize


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on the device."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def keep_freed_memory(device: torch.device) -> None:
    """For the rest of the process, as a GPU's allocator does.

    glibc would hand a step's gradients back to the system, and the next step would fault every page in again.
    """
    if device.type == "cpu" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, value in _GLIBC_THRESHOLDS.items():
            mallopt(option, value)


def release_cache(device: torch.device) -> None:
    """Give the allocator's unused memory back. On a Mac, the host can then have it."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def device_name(device: torch.device) -> str:
    """What a person calls the device, such as "NVIDIA H100 80GB HBM3"."""
    if device.type == "mps":
        return torch.backends.mps.get_name()
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        return str(capabilities.get("cpu_name") or platform.machine())
    return str(device)
