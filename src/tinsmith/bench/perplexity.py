"""The perplexity of a pretrained model whose linear layers are quantized, by Tinsmith and by bitsandbytes."""

import copy
import math
from collections.abc import Iterator
from pkgutil import resolve_name

import torch
from torch import nn

from tinsmith.bench.request import Request
from tinsmith.bench.tables import Row, Table
from tinsmith.bench.timing import dtype_name, fast_dtype
from tinsmith.errors import UsageError
from tinsmith.models.loading import load_weights
from tinsmith.models.opening import open_model
from tinsmith.nn.quantization import quantizable_layers, quantize, weight_of

_WINDOW = 1024
_WINDOWS = 16
_SCHEMES = {"unquantized": "none", "tinsmith int8": "int8", "tinsmith nf4": "nf4", "bitsandbytes nf4": "peer"}


def run(request: Request) -> Iterator[Table]:
    files, dtype = open_model(request.demo.model), fast_dtype(request.device)
    tokens = torch.tensor(files.tokenizer(request.text(), verbose=False).input_ids)
    length = min(_WINDOW, files.context_length or _WINDOW)
    if (whole := len(tokens) // length) == 0:
        raise UsageError(f"--data has {len(tokens)} tokens, and a window takes {length}", "give it more text")
    count = min(request.steps or _WINDOWS, whole)
    windows = tokens[: whole * length].view(whole, 1, length)[torch.arange(count) * whole // count].to(request.device)
    original = load_weights(files, dtype, request.device)

    @torch.no_grad()
    def measure(scheme: str) -> Row:
        model = copy.deepcopy(original)
        layers = quantizable_layers(model).values()
        weights = sum(weight_of(layer).numel() for layer in layers)
        if scheme == "none":
            stored = weights * dtype.itemsize
        elif scheme == "peer":
            stored = sum(map(_round_as_peer, layers))
        else:
            quantize(model, scheme)
            stored = sum(layer.get_buffer("quantized").nbytes for layer in layers)
        loss = sum(float(model(window, labels=window, use_cache=False).loss) for window in windows) / count
        return Row(figures={"bits a weight": 8 * stored / weights, "perplexity": math.exp(loss)})

    case = f"{files.location.rpartition('/')[2]}, {count} windows"
    yield Table(f"Perplexity, {dtype_name(dtype)}, {case} of {length:,} tokens", request.rows(measure, _SCHEMES), case)


def _round_as_peer(layer: nn.Module) -> int:
    """Gives it the values that bitsandbytes' NF4 would compute with, and returns the bytes that they take there."""
    peer, weight = resolve_name("bitsandbytes:functional"), weight_of(layer)
    codes, state = peer.quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4", compress_statistics=True)
    weight.copy_(peer.dequantize_4bit(codes, state))
    return int(codes.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes)
