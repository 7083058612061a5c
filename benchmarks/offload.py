"""The time and memory of an offloaded optimizer's step, save and load, on tensors shaped as Llama-3.2-1B's."""

import argparse
import contextlib
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch

import tinsmith

MIB = 2**20
EMBEDDING = (128256, 2048)
LAYER = [*[(2048, 2048), (512, 2048), (2048,)] * 2, *[(8192, 2048)] * 3]


@contextlib.contextmanager
def measured(name, device):
    """Prints the block's time, and by how much the process's and a CUDA card's memory rose in it."""
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    if on_cuda := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    yield
    done.set()
    card = f", card +{(torch.cuda.max_memory_allocated() - allocated) / MIB:.0f} MiB" if on_cuda else ""
    print(f"{name}: {time.perf_counter() - start:.2f} s, host +{(max(resident) - resident[0]) / MIB:.0f} MiB{card}")


def seconds_of_step(optimizer, weights):
    start = time.perf_counter()
    optimizer.step()
    weights[-1][0, 0].item()  # waits for the device
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the disk to measure; it needs room for the state twice")
    parser.add_argument("--device")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--state-bits", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    device = tinsmith.device(options.device)
    shapes = [EMBEDDING, *LAYER * options.layers]
    weights = [torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    noise = torch.randn(weights[0].numel(), dtype=torch.bfloat16, device=device)
    for each in weights:
        each.requires_grad_().grad = noise[: each.numel()].view(each.shape)
    tinsmith.optim.AdamW(weights[1:4], state_bits=options.state_bits).step()  # compiles and tests the kernels

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        optimizer = tinsmith.optim.AdamW(weights, state_bits=options.state_bits, offload_dir=folder)
        with measured(f"{1 + options.steps} steps", device):
            times = [seconds_of_step(optimizer, weights) for _ in range(1 + options.steps)]
        median, gigabytes = statistics.median(times[1:]), optimizer.offload.bytes_per_step / 1e9
        print(f"a step: {median:.2f} s, which is {gigabytes / median:.2f} GB/s read and as much written")
        with measured("torch.save", device):
            torch.save(optimizer.state_dict(), Path(folder, "saved.pt"))
        optimizer.offload.close()

        optimizer = tinsmith.optim.AdamW(weights, state_bits=options.state_bits, offload_dir=folder)
        with measured("torch.load(mmap=True) and load_state_dict", device):
            optimizer.load_state_dict(torch.load(Path(folder, "saved.pt"), mmap=True))
        optimizer.offload.close()


if __name__ == "__main__":
    main()
