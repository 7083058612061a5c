"""The memory that a run may use."""

from dataclasses import dataclass

import torch

from tinsmith import devices
from tinsmith.sizes import GIB

_LARGEST_SMALL_MAC = 32 * GIB


@dataclass(frozen=True)
class Budget:
    size: int
    source: str  # ends the phrase "the 21.3 GiB ..."
    taken: int = 0  # by other programs, which may yet give it back


def device_budget(device: torch.device, local_processes: int = 1) -> Budget:
    size = devices.usable_memory(device)
    source = "that Metal recommends here" if device.type == "mps" else f"of {device} ({devices.device_name(device)})"
    if local_processes > 1 and device.type != "cuda":  # on CUDA, each process has a card of its own
        return Budget(size // local_processes, f"that each of {local_processes} processes has on {device}")
    if device.type == "cuda":
        return Budget(size, source, size - torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_reserved(device))
    return Budget(size, source)


def mac_budget(memory: int) -> Budget:
    """Metal's recommended working set, which Apple does not document: this is the share that Macs have reported."""
    size = memory * 2 // 3 if memory <= _LARGEST_SMALL_MAC else memory * 3 // 4
    return Budget(size, f"that Metal grants on a {memory / GIB:g} GB Mac")
