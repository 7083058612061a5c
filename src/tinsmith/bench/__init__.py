"""Private: the benchmarks behind `tinsmith bench`. Each is a function from a `Request` to an iterator of `Table`s."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    function: str  # named, not imported, so that `--help` answers at once
    summary: str
    options: tuple[str, ...] = ()  # those of --steps and --model that it reads
    data: str = ""  # what --data has to be


QUICK = {
    "machine": Benchmark("measuring:machine", "a large matmul and a copy"),
    "optimizer": Benchmark("optimizer:in_memory", "an optimizer's step"),
    "gradients": Benchmark("gradients:run", "the gradients' norm, and accumulating them"),
    "attention": Benchmark("attention:run", "attention, forward and backward"),
    "rope": Benchmark("ops:rope", "RoPE"),
    "rms_norm": Benchmark("ops:rms_norm", "RMSNorm, plain and gated"),
    "glu": Benchmark("ops:glu", "SwiGLU"),
    "gated_delta": Benchmark("linear_attention:gated_delta", "the gated delta rule"),
    "causal_conv": Benchmark("linear_attention:causal_conv", "the short causal convolution"),
    "loss": Benchmark("ops:loss", "the output head and the loss"),
    "quantized": Benchmark("quantized:run", "a layer of int8 or NF4 weights"),
    "experts": Benchmark("experts:run", "the ops of a mixture of experts"),
    "kv_cache": Benchmark("kv_cache:run", "writing and reading a decoding step's cache"),
    "step": Benchmark("step:full", "a training step of Llama-3.2-1B", ("steps",)),
    "generation": Benchmark("generation:run", "greedy tokens a second"),
    "sampling": Benchmark("generation:sample", "sampling a token"),
}
_BOTH, _TEXT, _PHOTOS = ("steps", "model"), "a file of English text", "any photos, and again, one subject's"
LONG = {
    "step_7b": Benchmark("step:checkpointed", "a training step of Mistral 7B", ("steps",)),
    "adapter_step": Benchmark("step:adapted", "a step of LoRA on Llama-3-8B as NF4", ("steps",)),
    "chat_step": Benchmark("step:chats", "the same on rows as short as chats", ("steps",)),
    "hybrid_step": Benchmark("step:hybrid", "a step of LoRA on Qwen3.5-9B as NF4", ("steps",)),
    "mixture_step": Benchmark("step:mixture", "the same on a quarter of Qwen3-30B-A3B", ("steps",)),
    "dpo_epoch": Benchmark("preferences:run", "an epoch of DPO with LoRA on Llama-3-8B as NF4", ("steps",)),
    "decoding": Benchmark("decoding:run", "decoding Llama-3.2-1B, replayed in each way"),
    "demo_step": Benchmark("demo_step:run", "the demo's training step", _BOTH),
    "run_7b": Benchmark("whole_run:full", "the memory of a whole run of Mistral 7B"),
    "offload_run": Benchmark("whole_run:offloaded", "the same with its state on disk"),
    "adapter_run": Benchmark("whole_run:adapted", "the memory of a whole run of LoRA on Llama-3-8B"),
    "mac_run": Benchmark("budgets:full", "whole runs of Mistral 7B within a Mac's memory", ("steps",)),
    "mac_adapter_run": Benchmark("budgets:adapted", "the same of LoRA on Llama-3-8B", ("steps",)),
    "streaming": Benchmark("streaming:run", "LoRA on Llama-3-70B and Qwen3-30B-A3B, from disk", ("steps",)),
    "plans": Benchmark("plans:run", "the memory of whole runs beside their plans"),
    "diffusion": Benchmark("diffusion.runs:run", "the memory of Stable Diffusion, SDXL and Flux"),
    "diffusion_adapters": Benchmark("diffusion.adapters:run", "LoRA on image transformers: memory, speed", ("steps",)),
    "offload": Benchmark("optimizer:offloaded", "stepping, saving and loading state on disk", ("steps",)),
    "data": Benchmark("data:run", "reading files of a gigabyte", ("model",), _TEXT),
    "pretraining": Benchmark("pretraining:run", "held-out loss from scratch, and after a fine-tune", ("steps",), _TEXT),
    "long_tuning": Benchmark("pretraining:tune_long", "int8 weights over a long fine-tune", ("steps",), _TEXT),
    "lean": Benchmark("lean:run", "what Adafactor and int8 weights learn", _BOTH, "any, and again, general text"),
    "quality": Benchmark("quality:optimizers", "held-out loss after a fine-tune", _BOTH, "text or conversations"),
    "perplexity": Benchmark("quality:perplexity", "perplexity with int8 and NF4 weights", _BOTH, _TEXT),
    "adapters": Benchmark("quality:adapters", "what adapters learn, and their exports", _BOTH, "conversations"),
    "preferences": Benchmark("preference_learning:run", "what DPO, ORPO and KTO teach, at three rates", _BOTH),
    "diffusion_learning": Benchmark("diffusion.learning:run", "a small diffusion model learns", ("steps",), _PHOTOS),
}
BENCHMARKS = QUICK | LONG
