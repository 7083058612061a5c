"""Private: the benchmarks behind `tinsmith bench`. Each is a function from a `Request` to an iterator of `Table`s."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    function: str  # named, not imported, so that `--help` answers at once
    summary: str
    options: tuple[str, ...] = ()  # those of --steps and --model that it reads
    data: str = ""  # what --data has to be


QUICK = {
    "machine": Benchmark("timing:run", "a large matrix product and a copy"),
    "optimizer": Benchmark("optimizer:run", "an optimizer's step"),
    "attention": Benchmark("attention:run", "attention, forward and backward"),
    "rope": Benchmark("rope:run", "RoPE"),
    "rms_norm": Benchmark("rms_norm:run", "RMSNorm"),
    "glu": Benchmark("glu:run", "SwiGLU"),
    "loss": Benchmark("loss:run", "the output head and the loss"),
    "quantized": Benchmark("quantized:run", "a layer of int8 or NF4 weights"),
    "step": Benchmark("step:full", "a training step of Llama-3.2-1B", ("steps",)),
}
LONG = {
    "step_7b": Benchmark("step:checkpointed", "a training step of Mistral 7B", ("steps",)),
    "adapter_step": Benchmark("step:adapted", "a step of LoRA on Llama-3-8B as NF4", ("steps",)),
    "demo_step": Benchmark("demo_step:run", "the demo's training step", ("steps", "model")),
}
BENCHMARKS = QUICK | LONG
