"""Replayed decoding. Its oracles are the same steps from Python, bit for bit, and the eager model without a cache."""

import copy
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tinsmith
from tinsmith.generation import cache, decoder
from tinsmith.generation.choosing import Chooser
from tinsmith.generation.context import Context
from tinsmith.generation.generator import Generator, Request
from tinsmith.generation.options import Sampling
from tinsmith.generation.weights import prepare_for_decoding
from tinsmith.models import deferring

from support import published
from support.every_model import eager_twin
from support.families import eager_model, stir, tokens_of
from support.runners import DEVICES
from support.tiny_model import VOCABULARY_SIZE, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXT = tokens_of(1, 100)[0].tolist()
# Beside the dense ones of test_generator.py.
FAMILIES = (
    *("qwen3_5_moe", "qwen3_moe", "qwen3_vl", "gemma4", "gemma4_moe", "gemma4_unified", "gpt_oss"),
    *("mistral3", "lfm2", "smollm3", "deepseek_v3", "nemotron_h", "granitemoehybrid"),
)
# Windows beside full layers, a recurrence, and angles that change at 32 tokens.
VARIED = ("gemma3_text", "qwen3_5_text", "phi3")


@pytest.fixture(autouse=True, scope="module")
def _small_steps():
    """The cache then grows, and its windows move, within a few tokens."""
    with mock.patch.object(cache, "_SIZE_STEP", 16), mock.patch.multiple(decoder, _MOST_RESERVED=4, _UNSETTLED=3):
        yield


@functools.cache
def decoding(family, device="cpu"):
    model = copy.deepcopy(published._model(family)).to(device)
    prepare_for_decoding(model)
    return model


@torch.no_grad()
def assert_greedy(model, prompt, answer):
    """Each token is the likeliest of one pass without a cache. LongRoPE's angles depend on that pass's length."""
    switch = getattr(model.config, "original_max_position_embeddings", 0)
    for start, end in ((len(prompt), switch + 1), (max(len(prompt), switch + 1), None)):
        tokens = torch.tensor([[*prompt, *answer][:end]])
        if start < tokens.shape[1]:
            logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[0, start - 1 :]
            assert logits.argmax(1).tolist() == tokens[0, start:].tolist()


def replays(generator):
    assert generator.why_eager is None
    return sum(tape.replays for tape in generator._steps.tapes)


def tokens_from(generator, requests, batch_size=1):
    return [answer.tokens for answer in generator.answers(requests, batch_size)]


def with_logits(generator, requests, batch_size):
    """For a generator that samples, whose logits reach the host."""
    seen, on_host = [], Chooser.on_host
    with mock.patch.object(Chooser, "on_host", lambda *all_of: seen.append(all_of[1].clone()) or on_host(*all_of)):
        return tokens_from(generator, requests, batch_size), seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_replayed(family, device):
    generator, prompts = Generator(decoding(family, device), TOKENIZER), (TEXT[:9], TEXT[20:22])
    for prompt, answer in zip(prompts, tokens_from(generator, [Request(each, 16) for each in prompts], 2), strict=True):
        assert_greedy(published._model(family), prompt, answer)
    assert replays(generator) >= 6


def requests_of(most):
    def made(start, length, count, stop):
        return Request(TEXT[start : start + length], count, range(stop, VOCABULARY_SIZE))

    sizes = (st.integers(0, 50), st.integers(1, 40), st.integers(1, most), st.integers(250, VOCABULARY_SIZE))
    return st.lists(st.builds(made, *sizes), min_size=1, max_size=3)


@functools.cache
def twins(family, sampling, few_shapes):
    """They serve all examples, so that a tape which was recorded for one prompt meets the others."""
    options = {"sampling": sampling, "few_shapes": few_shapes}
    return [Generator(decoding(family), TOKENIZER, replay=each, **options) for each in (True, False)]


@pytest.mark.parametrize("family", VARIED)
def test_sampled_logits_are_those_without_replay_bit_for_bit(family):
    sampling = Sampling(1.0, seed=1, repetition_penalty=1.3)

    @settings(max_examples=6)
    @given(requests_of(20), st.integers(1, 3), st.booleans())
    def check(requests, batch_size, few_shapes):
        (got, logits), (expected, eager) = (
            with_logits(each, requests, batch_size) for each in twins(family, sampling, few_shapes)
        )
        assert got == expected
        assert all(map(torch.equal, logits, eager))

    check()
    assert sum(replays(twins(family, sampling, each)[0]) for each in (False, True)) > 30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", VARIED)
def test_greedy_answers_are_the_models_own_whether_or_not_a_step_is_queued_early(family, device):
    generator = Generator(decoding(family, device), TOKENIZER)

    @settings(max_examples=8)
    @given(requests_of(40), st.integers(1, 3), st.booleans())
    @example([Request(TEXT[:25], 103)], 1, True)  # across LongRoPE's switch, and to the last position
    def check(requests, batch_size, is_early):
        with mock.patch.object(decoder, "has_queue", return_value=is_early):
            answers = generator.answers(requests, batch_size)
        for request, answer in zip(requests, answers, strict=True):
            assert_greedy(published._model(family), request.tokens, answer.tokens)
            assert not set(answer.tokens[:-1]) & set(request.stop_ids)
            assert answer.tokens[-1] in request.stop_ids or len(answer.tokens) == request.max_new_tokens

    check()
    assert replays(generator) > 100


def test_the_next_step_is_queued_before_a_token_is_read_but_never_past_the_last(monkeypatch):
    widths, on_host = [], Chooser.on_host
    monkeypatch.setattr(decoder, "has_queue", lambda _: True)
    generator = Generator(decoding("gemma3_text"), TOKENIZER)
    generator._idle = running = generator._new_decoder()
    monkeypatch.setattr(Chooser, "on_host", lambda *all_of: widths.append(running._context.width) or on_host(*all_of))
    generator.answers([Request(TEXT[:5], 4)])
    assert widths == [6, 7, 8, 8]


@pytest.fixture
def reads(monkeypatch):
    """How many tokens each eager pass has."""
    counts, read = [], Context.read
    monkeypatch.setattr(Context, "read", lambda self, rows: counts.append(len(rows[0])) or read(self, rows))
    return counts


@pytest.mark.parametrize("family", VARIED)
def test_a_kept_cache_changes_no_answer_however_a_turn_differs_from_the_last(family):
    generators = [Generator(decoding(family), TOKENIZER, keeps_cache=True, few_shapes=each) for each in (False, True)]
    turn = st.tuples(st.integers(0, 16), st.integers(0, 12), st.integers(1, 12), st.integers(230, VOCABULARY_SIZE))

    @settings(max_examples=8)
    @given(st.lists(turn, min_size=2, max_size=4), st.sampled_from(generators), st.booleans())
    def check(turns, generator, is_early):
        history = TEXT[:14]
        for place, (dropped, added, count, stop) in enumerate(turns):
            prompt = history[: max(len(history) - dropped, 1)] + TEXT[20 * place :][:added]
            with mock.patch.object(decoder, "has_queue", return_value=is_early):
                (answer,) = tokens_from(generator, [Request(prompt, count, range(stop, VOCABULARY_SIZE))])
            assert_greedy(published._model(family), prompt, answer)
            history = prompt + answer

    check()
    assert sum(map(replays, generators)) > 20


@pytest.mark.parametrize(("family", "again"), [("llama", 0), ("gemma3_text", 1), ("qwen3_5_text", 1)])
def test_a_turn_reads_only_what_is_new(family, again, reads):
    generator, prompt = Generator(decoding(family), TOKENIZER, keeps_cache=True), TEXT[:30]
    (answer,) = tokens_from(generator, [Request(prompt, 20)])
    reads.clear()
    prompt += answer + TEXT[50:55]
    generator.answers([Request(prompt, 20)])
    assert sum(reads) == 1 + 5
    # As a template that drops a turn's reasoning. What forgets goes back to a point a little earlier.
    reads.clear()
    prompt[-2:] = TEXT[60:66]
    assert_greedy(published._model(family), prompt, *tokens_from(generator, [Request(prompt, 5)]))
    assert sum(reads) == 6 + again


def test_a_cache_is_freed_before_its_successor_fills_and_with_its_generator(monkeypatch):
    generator, alive, read = Generator(decoding("gemma3_text"), TOKENIZER), [], Context.read
    generator.answers([Request(TEXT[:5], 6)])
    keys = weakref.ref(generator._idle._context.cache.layers[1].keys)
    monkeypatch.setattr(Context, "read", lambda *both: alive.append(keys() is not None) or read(*both))
    gc.collect()
    gc.disable()
    try:
        generator.answers([Request(TEXT[:5], 6)] * 2, 2)
        keys = weakref.ref(generator._idle._context.cache.layers[1].keys)
        del generator
        assert (alive, keys()) == ([False], None)
    finally:
        gc.enable()


def test_an_interrupted_answer_leaves_nothing_behind():
    generator = Generator(decoding("qwen3_5_text"), TOKENIZER, keeps_cache=True)
    first, second = (generator.stream([Request(TEXT[:length], 9)]) for length in (7, 12))
    answers = [(one, other) for (_, one), (_, other) in zip(first, second, strict=True)][-1]
    next(generator.stream([Request(TEXT[:12], 9)]))
    for length, answer in zip((7, 12, 13), (*answers, *generator.answers([Request(TEXT[:13], 9)])), strict=True):
        assert_greedy(published._model("qwen3_5_text"), TEXT[:length], answer.tokens)


@pytest.mark.parametrize(
    ("family", "options"),
    [("moshi", {"sliding_window": 9, "ffn_dim": 64}), ("gpt2", {"pad_token_id": 1}), ("opt", {"ffn_dim": 64})],
)
def test_a_model_that_counts_on_its_cache_or_its_mask_is_replayed(family, options):
    """The first has its window only in its cache. Without a mask, the others would look at their inputs on the host."""
    model = stir(tiny_model(family, **options)).eval()
    requests = [Request(TEXT[:3], 24)]
    expected = model.generate(torch.tensor([TEXT[:3]]), do_sample=False, max_new_tokens=24, eos_token_id=None)
    prepare_for_decoding(model)
    generator = Generator(model, TOKENIZER)
    assert tokens_from(generator, requests) == expected[:, 3:].tolist()
    assert replays(generator) > 4


def test_dynamic_rope_is_replayed_up_to_the_last_position():
    eager = eager_model(rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e3}).eval()
    model = copy.deepcopy(eager)
    model(tokens_of(1, 200))  # which leaves other frequencies behind
    prepare_for_decoding(model)
    generator = Generator(model, TOKENIZER)
    assert_greedy(eager, TEXT, *tokens_from(generator, [Request(TEXT, 50)]))
    assert replays(generator) > 20


@pytest.mark.parametrize("changes_tokens", [False, True])
def test_a_table_on_disk_is_read_before_each_step(tmp_path, monkeypatch, changes_tokens):
    """A model may look up other rows than its tokens', as Gemma 4 does for an image's."""
    eager = eager_model().eval()
    eager.save_pretrained(tmp_path)
    monkeypatch.setattr(deferring, "LEAST_TABLE_ELEMENTS", 0)
    model = tinsmith.from_pretrained(tmp_path, quantize="int8", device="cpu")
    tinsmith.quantize(eager, "int8")
    prepare_for_decoding(model)
    generator = Generator(model, TOKENIZER)
    for each in (eager, model) if changes_tokens else ():
        each.model.embed_tokens.register_forward_pre_hook(lambda _, given: given[0] // 2)
    if changes_tokens:  # which the fetch must not see
        fetch = "tinsmith.generation.tables.StagedTables.fetch"
        monkeypatch.setattr(
            fetch, lambda self, tokens: setattr(self, "rows", [model.model.embed_tokens.forward(tokens)])
        )
    for prompt, answer in zip(
        (TEXT[:4], TEXT[9:10]), tokens_from(generator, [Request(TEXT[:4], 12), Request(TEXT[9:10], 12)], 2), strict=True
    ):
        assert_greedy(eager, prompt, answer)
    assert type(model.model.embed_tokens.weight) is deferring.DeferredParameter
    assert changes_tokens or replays(generator) > 5


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("openai-gpt", {}, "keeps no cache"),
        ("bloom", {}, "makes its own masks"),
        ("llama", {}, "on the host"),
        ("llama4_text", {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 32}, "a probe"),
    ],
)
def test_what_cannot_be_replayed_is_named_and_still_right(family, options, reason):
    eager = stir(tiny_model(family, **options)).eval()
    model = copy.deepcopy(eager)
    prepare_for_decoding(model)
    for each in (eager, model) if family == "llama" else ():
        each.lm_head.register_forward_hook(lambda _, __, logits: logits * logits.abs().max().item())
    generator = Generator(model, TOKENIZER)
    assert_greedy(eager, TEXT[:5], *tokens_from(generator, [Request(TEXT[:5], 8)]))
    assert reason in generator.why_eager
    assert Generator(model, TOKENIZER, replay=False).why_eager is None


@pytest.mark.parametrize(("family", "pads"), [("roberta", False), ("git", False), ("gpt_neo", True)])
def test_a_model_that_decodes_eagerly_is_padded_only_if_that_changes_nothing(family, pads):
    generator = Generator(eager_twin(family), TOKENIZER)
    requests = [Request(TEXT[:length], 6) for length in (9, 4, 6)]
    assert generator.answers(requests, 3) == generator.answers(requests, 1)
    assert generator._architecture.can_pad == pads
