"""The oracle is transformers' own `generate`, one prompt at a time."""

import copy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tinsmith
from tinsmith.errors import KernelUnavailableError, UsageError
from tinsmith.generation import cache
from tinsmith.generation.architecture import Architecture
from tinsmith.generation.context import Context
from tinsmith.generation.fixed_cache import FixedCache
from tinsmith.generation.generator import Generator, Request
from tinsmith.generation.options import Sampling
from tinsmith.native import library

from support.families import FAMILIES, eager_model, stir, tokens_of
from support.mixtures import mixture
from support.runners import DEVICES
from support.tiny_model import CONTEXT_LENGTH, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
PROMPTS = [row[:length].tolist() for row, length in zip(tokens_of(3), (11, 1, 6), strict=True)]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
# Local attention by a table, ALiBi, a recurrence, a convolution between attention layers, no cache, two sets of angles.
OTHERS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "bloom": {},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "openai-gpt": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 14},
}


def model_of(family="llama", device="cpu"):
    model = eager_model(family).eval()
    if family != "gemma2":  # torch's attention has no soft cap
        model.set_attn_implementation("sdpa")
    return model.to(device)


def plain(model, prompt, count, **options):
    inputs = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 1, "max_new_tokens": count} | options
    return model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)[0, len(prompt) :].tolist()


def written(model, count=12, batch_size=3, prompts=PROMPTS, sampling=None, **options):
    generator = Generator(model, TOKENIZER, sampling or Sampling(), **options)
    return [answer.tokens for answer in generator.answers([Request(each, count) for each in prompts], batch_size)]


@pytest.fixture
def small_steps(monkeypatch):
    """The cache then grows, and its windows move, within a few tokens."""
    monkeypatch.setattr(cache, "_SIZE_STEP", 16)
    monkeypatch.setattr("tinsmith.generation.decoder._MOST_RESERVED", 0)


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_transformers_batched_as_singly(family, device):
    model = model_of(family, device)
    expected = [plain(model, prompt, 24) for prompt in PROMPTS]
    assert written(model, 24, batch_size=1) == expected
    assert written(model, 24) == expected
    assert written(model, 24, few_shapes=True) == expected
    tinsmith.patch(model)
    generator = Generator(model, TOKENIZER)
    assert [answer.tokens for answer in generator.answers([Request(each, 24) for each in PROMPTS], 2)] == expected
    assert generator.why_eager is None
    assert generator._steps.tapes


@pytest.mark.parametrize("family", OTHERS)
def test_models_with_other_kinds_of_memory_equal_transformers(family):
    model = stir(tiny_model(family, **copy.deepcopy(OTHERS[family]))).eval()
    expected = [plain(model, prompt, 10, use_cache=False) for prompt in PROMPTS]
    assert written(model, 10) == expected
    assert written(model, 10, few_shapes=True) == expected


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("few_shapes", [False, True])
@pytest.mark.parametrize(("patched", "is_fixed"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@torch.no_grad()
def test_cached_logits_equal_the_full_pass(family, patched, is_fixed, few_shapes):
    model = model_of(family)
    rows, starts = tokens_of(2, 60), (3, 21)
    expected = model(rows).logits
    if patched:
        tinsmith.patch(model)
    context = Context(Architecture(model, few_shapes))
    logits, fixed = context.read(context.clear([rows[0, :3].tolist(), rows[1, :21].tolist()])), FixedCache(context)
    for step in range(38):
        places = [start + step for start in starts]
        torch.testing.assert_close(logits, expected[[0, 1], [place - 1 for place in places]], atol=2e-5, rtol=1e-5)
        tokens = rows[[0, 1], places][:, None]
        if is_fixed:
            if not fixed.room:
                fixed.prepare()
            logits = fixed.forward(tokens)
            fixed.count_step()
        else:
            logits = context.read(tokens.tolist())


@pytest.mark.parametrize("few_shapes", [False, True])
def test_a_mixture_that_trains_with_a_balancing_loss_answers_without(few_shapes):
    model = mixture("qwen3_moe").eval()
    expected = [plain(model, prompt, 4) for prompt in PROMPTS]
    model.config.output_router_logits = True
    assert written(model, 4, few_shapes=few_shapes) == expected


@torch.no_grad()
def test_a_sliding_window_bounds_the_cache():
    model = model_of("mistral")
    held = cache.make_cache(model.config, few_shapes=False)
    for length in (1000, *[1] * 600):
        held.update(torch.ones(1, 2, length, 16), torch.ones(1, 2, length, 16), 0)
    assert (held.get_seq_length(), held.layers[0].keys.shape[2]) == (1600, 256)


@pytest.mark.parametrize("device", DEVICES)
def test_the_models_penalty_applies_and_its_sampling_defaults_do_not(device):
    model = model_of("qwen3", device)
    unpenalised = written(model)
    model.generation_config.update(repetition_penalty=1.6, do_sample=True, temperature=5.0)
    assert written(model) == [plain(model, prompt, 12) for prompt in PROMPTS] != unpenalised
    assert written(model, sampling=Sampling(repetition_penalty=1.0)) == unpenalised


@pytest.mark.parametrize("device", DEVICES)
def test_samples_depend_on_the_seed_but_not_on_the_batch_or_the_device(device):
    sampling = Sampling(temperature=0.9, top_k=50, top_p=0.9, seed=3)
    state = torch.get_rng_state()
    alone = [written(model_of(), prompts=[prompt], sampling=sampling)[0] for prompt in PROMPTS]
    model = model_of(device=device)
    *together, repeat = written(model, batch_size=4, prompts=[*PROMPTS[::-1], PROMPTS[0]], sampling=sampling)
    assert together[::-1] == alone
    assert repeat != alone[0]
    assert written(model, sampling=Sampling(temperature=0.9, top_k=50, top_p=0.9, seed=4)) != alone
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("device", DEVICES)
def test_each_row_stops_at_its_own_tokens_of_any_dtype(device):
    model = model_of(device=device)
    free = written(model, prompts=PROMPTS * 2)
    forms = (
        lambda token: torch.tensor([token], dtype=torch.int32, device=device),
        lambda token: torch.tensor(token, dtype=torch.int16),
        lambda token: np.array([token, 65535], np.uint16),
        lambda token: [np.int64(token)],
        lambda token: token,
        lambda token: {token},
    )
    requests = [
        Request(torch.tensor(prompt, dtype=torch.int32), 12, form(tokens[place]))
        for place, (prompt, tokens, form) in enumerate(zip(PROMPTS * 2, free, forms, strict=True))
    ]
    for place, answer in enumerate(Generator(model, TOKENIZER).answers(requests, 6)):
        assert answer.tokens == free[place][: free[place].index(free[place][place]) + 1]
        assert (answer.text, answer.ending) == (TOKENIZER.decode(answer.tokens[:-1], True), "stop_token")


def test_an_answer_ends_with_the_models_positions_and_a_longer_prompt_is_refused():
    model = model_of("gpt2")
    prompts = [tokens_of(1, CONTEXT_LENGTH - 2)[0].tolist(), PROMPTS[0]]
    for few_shapes in (False, True):
        generator = Generator(model, TOKENIZER, few_shapes=few_shapes)
        full, short = generator.answers([Request(prompt, 9) for prompt in prompts], 2)
        assert (full.tokens, full.ending) == (plain(model, prompts[0], 2), "context_length")
        assert (short.tokens, short.ending) == (plain(model, prompts[1], 9), "max_new_tokens")
    with pytest.raises(UsageError, match=r"128 tokens.*128 positions"):
        generator.answers([Request([5] * CONTEXT_LENGTH, 1)])


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_model_that_gives_only_nan_is_named(temperature):
    model = model_of()
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(UsageError, match="NaN"):
        written(model, sampling=Sampling(temperature))


def test_greedy_answers_need_no_kernel_library(monkeypatch):
    def missing():
        raise KernelUnavailableError

    model = model_of()
    monkeypatch.setattr(library, "ops", missing)
    assert written(model, 4) == [plain(model, prompt, 4) for prompt in PROMPTS]


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add((func, *(each.shape for each in args if isinstance(each, torch.Tensor))))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("patched", [False, True])
def test_longer_answers_and_other_prompts_bring_no_new_shapes(patched):
    model = model_of("qwen2")
    if patched:
        tinsmith.patch(model)
    with Shapes() as few:
        written(model, 3, few_shapes=True)
    with Shapes() as many:
        written(model, 20, prompts=[prompt + [7] * 4 for prompt in PROMPTS], few_shapes=True)
    assert many.seen == few.seen
    assert len({cache.capacity_for(length) for length in range(1, 32768)}) <= 25
