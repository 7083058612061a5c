"""Attention in float64 with every score stored, and the comparison of a back end with it."""

import math

import torch

import tinsmith

# The greatest error, as a share of the greatest value: a few roundings of the weights and of the result.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def heads(queries, keys=None, *, batch=2, count=2, key_count=None, width=16, value_width=None, dtype=torch.float32):
    keys, key_count = queries if keys is None else keys, key_count or count
    return [
        random(batch, count, queries, width, dtype=dtype, seed=1),
        random(batch, key_count, keys, width, dtype=dtype, seed=2),
        random(batch, key_count, keys, value_width or width, dtype=dtype, seed=3),
    ]


def stored_scores(
    q,
    k,
    v,
    *,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    key_padding_mask=None,
    segment_ids=None,
    bias=None,
    sinks=None,
):
    queries, keys = q.shape[2], k.shape[2]
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    seen = torch.ones_like(scores, dtype=torch.bool)
    if bias is not None:
        scores, seen = scores + bias.nan_to_num(neginf=0), seen & (bias != -math.inf)
    if causal:
        seen = seen.tril(keys - queries)
    if window is not None:
        seen = seen.triu(keys - queries - window + 1)
    if key_padding_mask is not None:
        seen = seen & key_padding_mask.bool()[:, None, None, :]
    if segment_ids is not None:
        seen = seen & (segment_ids[:, None, keys - queries :, None] == segment_ids[:, None, None, :])
    alive = seen.any(3, keepdim=True)
    scores = scores.masked_fill(~seen & alive, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return (scores.softmax(3)[..., :keys] * alive) @ v


def with_gradients(function, tensors, device="cpu", dtype=None, **options):
    """The output, then the gradient of each tensor and of each option that needs one, all on the CPU."""

    def moved(value):
        if not isinstance(value, torch.Tensor):
            return value
        wanted = dtype if value.is_floating_point() else None
        return value.detach().to(device, wanted).requires_grad_(value.requires_grad)

    leaves = [moved(tensor).requires_grad_() for tensor in tensors]
    options = {name: moved(value) for name, value in options.items()}
    output = function(*leaves, **options)
    leaves += [value for value in options.values() if getattr(value, "requires_grad", False)]
    upstream = random(*output.shape, seed=4).bfloat16().to(device, output.dtype)
    return [tensor.detach().cpu() for tensor in (output, *torch.autograd.grad(output, leaves, upstream))]


def assert_near(got, expected, dtype):
    for name, mine, theirs in zip(
        ("output", "dq", "dk", "dv", "an option's gradient", "another's"), got, expected, strict=False
    ):
        assert mine.shape == theirs.shape, name
        if theirs.numel():
            error = float((mine.double() - theirs).abs().max())
            assert error <= TOLERANCES[dtype] * max(float(theirs.abs().max()), 1), f"{name} is off by {error}"
    assert len(got) == len(expected)


def check(device, tensors, **options):
    got = with_gradients(tinsmith.ops.attention, tensors, device, **options)
    assert all(result.dtype == tensors[0].dtype for result in got[:4])
    assert_near(got, with_gradients(stored_scores, tensors, dtype=torch.float64, **options), tensors[0].dtype)
    return got
