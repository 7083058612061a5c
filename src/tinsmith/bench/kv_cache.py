"""What a decoding step does with one layer's keys and values, at Llama-3.2-1B's sizes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tinsmith.bench.harness import Request, Table
from tinsmith.bench.measuring import dtype_name
from tinsmith.bench.ops import compare_calls
from tinsmith.ops import attention
from tinsmith.ops.attention.delegation import torch_attention
from tinsmith.ops.cache_write import cache_write

_HEADS, _KEY_HEADS, _WIDTH, _CAPACITY = 32, 8, 64, 1024


def run(request: Request) -> Iterator[Table]:
    device, dtype = request.device, request.dtype
    sizes = f"{dtype_name(dtype)}, {_HEADS} heads on {_KEY_HEADS} of {_WIDTH}, room for {_CAPACITY:,} tokens"

    def random(heads: int, tokens: int) -> Tensor:
        return torch.randn(1, heads, tokens, _WIDTH, dtype=dtype, device=device)

    query, key, value = (random(heads, 1) for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS))
    slot = torch.tensor([_CAPACITY * 3 // 4], device=device)
    ours, theirs = ([random(_KEY_HEADS, _CAPACITY).zero_() for _ in range(2)] for _ in range(2))

    def our_write() -> Tensor:
        cache_write(ours[0], ours[1], key, value, slot)
        return ours[1]

    def their_write() -> Tensor:
        theirs[0].index_copy_(2, slot, key)
        return theirs[1].index_copy_(2, slot, value)

    yield compare_calls(request, "Storing a token", sizes, {"tinsmith": our_write, "eager torch": their_write})

    inputs = query, random(_KEY_HEADS, _CAPACITY), random(_KEY_HEADS, _CAPACITY)
    filled = torch.arange(_CAPACITY, device=device)[None] <= slot
    mask = filled[:, None, None]
    attending = {
        "tinsmith": lambda: attention(*inputs, key_padding_mask=filled),
        "eager torch": lambda: torch_attention(*inputs, attn_mask=mask, enable_gqa=True),
    }
    yield compare_calls(request, "Attending", sizes, attending)
