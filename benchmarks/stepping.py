"""What the benchmarks of whole training steps share: real architectures, and how steps are measured."""

import argparse
import time

import psutil
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from tinsmith import devices

GIB = 2**30
WARM_UP_STEPS = 2
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "tiny": ((64, 128, 2, 4, 2), {"vocab_size": 512}),
    "llama-1b": ((2048, 8192, 16, 32, 8), {"vocab_size": 128256, "tie_word_embeddings": True}),
    "mistral-7b": ((4096, 14336, 32, 32, 8), {"vocab_size": 32000}),
    "llama-8b": ((4096, 14336, 32, 32, 8), {"vocab_size": 128256}),
}


def add_workload(parser: argparse.ArgumentParser, model: str, batch_size: int, seq_len: int) -> None:
    parser.add_argument("--model", choices=MODELS, default=model)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--seq-len", type=int, default=seq_len)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device")


def config_of(options: argparse.Namespace) -> LlamaConfig:
    sizes, others = MODELS[options.model]
    return LlamaConfig(**dict(zip(_SIZES, sizes, strict=True)), **others, max_position_embeddings=options.seq_len)


def random_model(options: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    with devices.device(options.device):
        return AutoModelForCausalLM.from_config(config_of(options), dtype=torch.bfloat16).train()


def measure_steps(model: nn.Module, optimizer: torch.optim.Optimizer, options: argparse.Namespace) -> dict[str, object]:
    """Every call sees the same tokens, so the last losses of two stacks can be compared."""
    device = devices.device(options.device)
    shape = (WARM_UP_STEPS + options.steps, options.batch_size, options.seq_len)
    batches = torch.randint(config_of(options).vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(device)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    has_peaks = device.type == "cuda"  # only its allocator records them
    if has_peaks:
        torch.cuda.empty_cache()
    for tokens in batches[:WARM_UP_STEPS]:
        step(tokens)
    devices.synchronize(device)
    if has_peaks:
        torch.cuda.reset_peak_memory_stats(device)
    started = time.perf_counter()
    losses = [step(tokens) for tokens in batches[WARM_UP_STEPS:]]
    devices.synchronize(device)
    seconds = time.perf_counter() - started
    return {
        "last_loss": round(losses[-1].item(), 4),
        "peak_gib": round(torch.cuda.max_memory_allocated(device) / GIB, 2) if has_peaks else None,
        "reserved_gib": round(torch.cuda.max_memory_reserved(device) / GIB, 2) if has_peaks else None,
        "host_gib": round(psutil.Process().memory_info().rss / GIB, 2),
        "tokens_per_second": round(batches[WARM_UP_STEPS:].numel() / seconds),
        "device": devices.device_name(device),
    }
