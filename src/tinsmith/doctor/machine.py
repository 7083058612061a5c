"""The machine and its software, as far as they can be told without torch."""

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

import psutil

import tinsmith
from tinsmith.allocators import swap_in_use
from tinsmith.doctor import Context, Finding

_PACKAGES = ("torch", "transformers", "peft", "accelerate", "numpy")
_SETTINGS = ("TINSMITH_", "PYTORCH_MPS_", "PYTORCH_ENABLE_MPS_", "PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_")
_SYSCTLS = {
    "chip": "machdep.cpu.brand_string",
    "model": "hw.model",
    "performance_cores": "hw.perflevel0.physicalcpu",
    "efficiency_cores": "hw.perflevel1.physicalcpu",
    "macos_build": "kern.osversion",
    "is_virtual": "kern.hv_vmm_present",
    "wired_limit_mb": "iogpu.wired_limit_mb",  # not 0 if the user has set Metal's share
}
_RUSAGE_INFO_V4 = 4


class ResourceUsage(ctypes.Structure):
    """`rusage_info_v4` of macOS's <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("before", ctypes.c_uint64 * 28),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("after", ctypes.c_uint64 * 6),
    )


def describe(_context: Context) -> Iterator[Finding]:
    memory, facts = psutil.virtual_memory(), versions()
    yield {"summary": f"{facts['system']}, {facts['machine']}", "versions": facts, "settings": settings()}
    yield {
        "cores": psutil.cpu_count(logical=False),
        "threads": psutil.cpu_count(),
        "memory_bytes": memory.total,
        "available_bytes": memory.available,
        "swap_bytes": swap_in_use(),
    }
    if sys.platform == "darwin":
        yield {name: _sysctl(key) for name, key in _SYSCTLS.items()}


def versions() -> dict[str, str | None]:
    return {
        "tinsmith": tinsmith.__version__,
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        "system": f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.platform(terse=True),
        "machine": platform.machine(),
    }


def settings() -> dict[str, str]:
    """Folders are left out: the report is for pasting in public."""
    return {
        name: "(set)" if name.endswith(("_DIR", "_CXX")) else value
        for name, value in sorted(os.environ.items())
        if name.startswith(_SETTINGS)
    }


def peak_footprint() -> int | None:
    """On macOS, the most that this process has held. Unlike the resident set, it counts Metal's buffers."""
    ask, usage = getattr(ctypes.CDLL(None), "proc_pid_rusage", None), ResourceUsage()
    if ask is None or ask(os.getpid(), _RUSAGE_INFO_V4, ctypes.byref(usage)) != 0:
        return None
    return int(usage.lifetime_max_phys_footprint)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _sysctl(key: str) -> str | None:
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", key], capture_output=True, text=True, check=False)
    return answer.stdout.strip() or None
