"""A decoding step's own kernels: storing a token in a cache, and one query's attention."""

import pytest
import torch

import tinsmith
from tinsmith.native import library
from tinsmith.ops.attention import one_query
from tinsmith.ops.attention.call import Call
from tinsmith.ops.cache_write import cache_write

from support.attention import stored_scores
from support.rows import F32, assert_rounded_once, each_dtype, moved, random
from support.runners import CPU, GPUS, OTHER_ISAS, REAL_GPUS, name_of

each_kernel = pytest.mark.parametrize("runner", [CPU, *OTHER_ISAS, *GPUS], ids=name_of, indirect=True)


@each_dtype
def test_a_token_reaches_its_slot_and_no_other(runner, dtype):
    caches = [random(2, 3, 5, width, dtype=dtype, seed=width) for width in (72, 9)]
    tokens = [random(2, 1, 3, 90, dtype=dtype).transpose(1, 2)[..., 1:73], random(2, 3, 1, 18, dtype=dtype)[..., ::2]]
    got = [each.to(runner.device, copy=True) for each in caches]
    with runner.running("cache_write"):
        cache_write(*got, *(moved(each, runner.device) for each in tokens), torch.tensor([9, 4]).to(runner.device)[1:])
    for cache, token, result in zip(caches, tokens, got, strict=True):
        assert torch.equal(result.cpu(), torch.cat([cache[:, :, :4], token], 2))


@each_kernel
@pytest.mark.parametrize("slot", [-1, 5])
def test_a_slot_outside_the_cache_writes_nothing(runner, slot):
    whole, token = torch.zeros(4, 1, 5, 8, device=runner.device), torch.ones(1, 1, 1, 8, device=runner.device)
    cache_write(whole[1:2], whole[2:3], token, token, torch.tensor([slot], device=runner.device))
    assert not whole.any()


@each_kernel
@each_dtype
@pytest.mark.parametrize(
    ("keys", "width", "value_width", "options"),
    [(270, 64, 64, {}), (3, 8, 24, {"softcap": 1.5}), (70, 72, 128, {"sinks": random(4)}), (40, 256, 200, {})],
)
def test_one_query_matches_float64_and_never_meets_a_hidden_key(runner, dtype, keys, width, value_width, options):
    query = random(3, 1, 6, width, dtype=dtype, deviation=3).transpose(1, 2)[:, :4]
    key, value = (random(3, 2, keys, each, dtype=dtype, seed=seed) for seed, each in enumerate((width, value_width), 1))
    mask = torch.stack([random(keys) > 0, torch.arange(keys) == keys - 1, torch.zeros(keys, dtype=torch.bool)])
    exact = stored_scores(query.double(), key.double(), value.double(), scale=0.1, key_padding_mask=mask, **options)
    key, value = (each.where(mask[:, None, :, None], torch.nan) for each in (key, value))
    tensors = (query, key, value, None, options.get("sinks"), mask)
    call = Call(*(each if each is None else moved(each, runner.device) for each in tensors))
    with runner.running("one_query_attention"):
        got = one_query.attend(call._replace(scale=0.1, softcap=options.get("softcap")), runner.backend)
    assert_rounded_once(got.cpu(), exact, dtype)


@pytest.mark.parametrize("runner", [CPU, *(each for each in REAL_GPUS if each.name == "cuda")], ids=name_of)
def test_attention_takes_it_only_without_gradients(runner):
    query, key = (random(1, 2, length, 16).to(runner.device).requires_grad_() for length in (1, 9))
    mask = torch.arange(9, device=runner.device)[None] < 5
    with runner.running("one_query_attention"), tinsmith.use_backend("auto"), torch.no_grad():
        stepped = tinsmith.ops.attention(query, key, key, key_padding_mask=mask)
    trained = tinsmith.ops.attention(query, key, key, key_padding_mask=mask)
    assert trained.requires_grad
    torch.testing.assert_close(stepped, trained)


def test_the_ops_refuse_tensors_that_do_not_fit():
    cache, token, slot = torch.zeros(1, 2, 4, 8), torch.zeros(1, 2, 1, 8, dtype=F32), torch.tensor([0])
    mask = torch.ones(1, 4, dtype=torch.bool)
    for name, *arguments in (
        ("cache_write", [cache], [token[:, :1]], slot),
        ("cache_write", [cache[:, :, :2]], [token], slot),
        ("cache_write", [cache], [token], slot.int()),
        ("one_query_attention", token, cache, cache, mask[:, :3], None, token.clone(), 1.0, None),
        ("one_query_attention", token, cache, cache[:, :1], mask, None, token.clone(), 1.0, None),
        ("one_query_attention", token, cache, cache, mask, torch.zeros(1), token.clone(), 1.0, None),
        ("one_query_attention", token, cache, cache, mask, None, token[:, :1].clone(), 1.0, None),
    ):
        with pytest.raises((ValueError, RuntimeError), match=f"tinsmith {name}"):
            getattr(library.ops(), f"{name}_kernel")(*arguments, False)
