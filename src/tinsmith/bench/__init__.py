"""Private: the benchmarks behind `tinsmith bench`. Each is a module with `run(device) -> Iterator[Table]`."""

NAMES = ("optimizer", "attention", "rope", "rms_norm", "glu", "loss", "quantized")
