import io
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tinsmith.audit import mps_audit
from tinsmith.generation.architecture import Architecture
from tinsmith.generation.context import Context
from tinsmith.generation.decoder import Decoder
from tinsmith.generation.step import Step
from tinsmith.replay.tape import Tape

from support.tiny_model import save_tiny_model


def plain_answer(folder, prompt, count=12):
    """transformers' own, for a text or a conversation."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def turn(text, role="user"):
    return {"role": role, "content": text}


@pytest.fixture
def generate(command, chat_model):
    return lambda *options: command("generate", "--model", chat_model, "--max-new-tokens", 12, *options)


@pytest.fixture
def prompts_seen(monkeypatch, chat_model):
    seen, start = [], Decoder.start
    tokenizer = AutoTokenizer.from_pretrained(chat_model)

    def recording(self, prompts, longest_answer):
        seen.extend(map(tokenizer.decode, prompts))
        start(self, prompts, longest_answer)

    monkeypatch.setattr(Decoder, "start", recording)
    return seen


def test_a_prompt_is_a_turn_where_the_model_has_a_template(generate, chat_model, text_model):
    for options, folder, prompt in (
        ((), chat_model, [turn("tin")]),
        (("--system", "Be brief."), chat_model, [turn("Be brief.", "system"), turn("tin")]),
        (("--raw",), chat_model, "tin"),
        (("--model", text_model), text_model, "tin"),
    ):
        status, out, err = generate("--prompt", "tin", *options)
        assert (status, out) == (0, plain_answer(folder, prompt) + "\n")
    assert "reached --max-new-tokens" in err


def test_several_prompts_are_answered_in_order(generate, chat_model):
    Path("prompts.txt").write_bytes("a longer one\r\n\r\né\r\n".encode("utf-16"))
    options = ("--prompt", "tin", "--prompt-file", "prompts.txt", "--batch-size", 2)
    expected = {prompt: plain_answer(chat_model, [turn(prompt)]) for prompt in ("tin", "a longer one", "é")}
    assert generate(*options)[1] == "\n\n".join(expected.values()) + "\n"
    records = [json.loads(line) for line in generate(*options, "--json")[1].splitlines()]
    assert [(record["prompt"], record["text"]) for record in records] == list(expected.items())


def test_text_is_printed_before_the_next_token_is_computed(generate, monkeypatch, capsys):
    printed, step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self: printed.append(capsys.readouterr().out) or step(self))
    generate("--prompt", "tin")
    assert sum(map(bool, printed)) > 3


def test_a_stop_string_ends_only_its_row_and_is_never_printed(generate, chat_model):
    first, second = (plain_answer(chat_model, [turn(prompt)], 30) for prompt in ("tin", "copper pot"))
    stop = next(first[place : place + 2] for place in range(3, 20) if first[place : place + 2] not in second)
    out = generate("--prompt", "tin", "--prompt", "copper pot", "--stop", stop, "--max-new-tokens", 30, "--json")[1]
    stopped, whole = map(json.loads, out.splitlines())
    assert (stopped["text"], stopped["ending"]) == (first[: first.index(stop)], "stop_string")
    assert whole["text"] == second


def test_a_stop_typed_with_a_backslash_matches_a_line_break(generate, chat_model, monkeypatch):
    (line_break,) = AutoTokenizer.from_pretrained(chat_model).encode("\n", add_special_tokens=False)
    monkeypatch.setattr(Step, "__call__", lambda _: torch.tensor([line_break]))
    record = json.loads(generate("--prompt", "tin", "--stop", r"\n", "--json")[1])
    assert (record["tokens"][1:], record["ending"]) == ([line_break], "stop_string")


def test_a_special_token_can_be_a_stop(generate, monkeypatch):
    monkeypatch.setattr(Step, "__call__", lambda _: torch.tensor([2]))
    record = json.loads(generate("--prompt", "tin", "--stop", "<|start|>", "--json")[1])
    assert (record["tokens"][1:], record["ending"]) == ([2], "stop_token")


def test_the_seed_that_is_shown_repeats_the_samples(generate):
    _, out, err = generate("--prompt", "tin", "--top-p", 0.999)
    seed = int(re.search(r"--seed (\d+)", err)[1])
    assert generate("--prompt", "tin", "--top-p", 0.999, "--seed", seed)[1] == out
    assert len({generate("--prompt", "tin", "--temperature", 2, "--seed", each)[1] for each in (1, 2)}) == 2


def test_settings_of_the_model_that_are_not_applied_are_named(generate, chat_model):
    shutil.copytree(chat_model, "model")
    GenerationConfig(no_repeat_ngram_size=2, num_beams=1).save_pretrained("model")
    assert "generation config: no_repeat_ngram_size\n" in generate("--prompt", "tin", "--model", "model")[2]


def test_a_chat_remembers_resets_and_outlives_a_long_question(generate, chat_model, monkeypatch, prompts_seen):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"\nb\n{'x' * 200}\n{'c' * 60}\n/reset\nd\n"))
    status, out, err = generate("--chat", "--prompt", "a")
    first = plain_answer(chat_model, [turn("a")])
    second = plain_answer(chat_model, [turn("a"), turn(first.strip(), "assistant"), turn("b")])
    assert (status, out.startswith(f"{first}\n{second}\n")) == (0, True)
    assert "no room for an answer" in err
    assert "earliest turns" in err
    assert "user\na<" not in prompts_seen[2]
    assert prompts_seen[3:] == ["<s><|start|>user\nd<|end|>\n<|start|>assistant\n"]


def test_ctrl_c_drops_one_answer_of_a_chat(generate, text_model, monkeypatch, prompts_seen):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Step, "__call__", interrupted)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n/exit\nc\n"))
    assert generate("--chat", "--model", text_model)[0] == 0
    assert prompts_seen == ["User: a\nAssistant:", "User: b\nAssistant:"]


@pytest.mark.parametrize(
    "record", [{"messages": [turn("?"), turn("tin", "assistant")]}, {"prompt": "?", "completion": "tin"}]
)
def test_a_run_answers_as_it_was_trained(command, text_model, record):
    Path("data.jsonl").write_text(f"{json.dumps(record)}\n" * 4)
    training = ("--model", text_model, "--data", "data.jsonl", "--steps", 40, "--lr", 1e-2, "--dtype", "fp32")
    assert command("finetune", *training, "--out", "run")[0] == 0
    answer = json.loads(command("generate", "--model", "run", "--prompt", "?", "--json")[1])
    assert (answer["text"].strip(), answer["ending"]) == ("tin", "stop_token")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--temperature", "nan"), "--temperature must be"),
        (("--top-p", 0), "--top-p must be"),
        (("--top-k", -1), "--top-k must be"),
        (("--seed", -1), "--seed must be"),
        (("--repetition-penalty", 0), "--repetition-penalty must be"),
        (("--max-new-tokens", 0), "at least 1"),
        (("--stop", ""), "--stop is empty"),
        (("--prompt", "\udcff"), "not UTF-8"),
        (("--prompt", "x" * 128), "128 positions"),
        (("--raw", "--chat"), "--raw"),
        (("--prompt-file", "absent.txt"), "absent.txt does not exist"),
        (("--model", "./absent"), "does not exist"),
        (("--device", "cuda:99"), "this machine has"),
    ],
)
def test_a_mistake_is_named_before_any_answer(generate, options, words):
    status, out, err = generate("--prompt", "tin", *options)
    assert (status, out) == (2, "")
    assert words in err


@pytest.mark.parametrize("options", [(), ("--top-k", 20, "--repetition-penalty", 1.2, "--dtype", "bf16")])
def test_generation_passes_the_mps_audit(generate, monkeypatch, options):
    widths, forward = set(), Architecture.forward

    def noting(self, tokens, *others):
        widths.update([tokens.shape[1]] * (self.device.type == "mps"))  # a probe's stand-in is on the CPU
        return forward(self, tokens, *others)

    monkeypatch.setattr(Architecture, "forward", noting)
    monkeypatch.setattr("tinsmith.devices.device", lambda _: torch.device("mps"))
    with mps_audit() as report, mock.patch.object(torch.mps.Event, "synchronize") as waits:
        status = generate("--prompt", "tin", "--prompt", "brass", "--max-new-tokens", 3, *options)[0]
    assert waits.call_count == (0 if options else 2)  # greedy steps are queued early
    assert not report.findings, report
    assert (status, widths) == (0, {32, 1})


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_replay_is_on_unless_it_is_turned_off_and_changes_no_answer(generate, monkeypatch, dtype):
    replays, play = [], Tape.__call__
    monkeypatch.setattr(Tape, "__call__", lambda *both: replays.append(1) or play(*both))
    _, expected, err = generate("--prompt", "tin", "--dtype", dtype, "--replay", "off")
    assert not replays
    _, out, more = generate("--prompt", "tin", "--dtype", dtype)
    assert (out, len(replays) > 5, "not replayed" in err + more) == (expected, True, False)


def test_why_a_model_is_not_replayed_is_said_once(generate, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    err = generate("--chat", "--model", save_tiny_model(tmp_path / "bloom", "bloom"))[2]
    assert err.count("decoding is not replayed, and so is slower: its attention makes its own masks") == 1


def test_a_chat_reads_its_first_turn_once(generate, monkeypatch):
    texts, read = [], Context.read
    monkeypatch.setattr(Context, "read", lambda self, rows: texts.append(rows[0]) or read(self, rows))
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    assert generate("--chat")[0] == 0
    assert [each[0] for each in texts[-2:]].count(0) == 1  # the BOS


@pytest.mark.parametrize(("options", "expected"), [((), False), (("--quantize", "nf4"), True)])
def test_the_head_is_quantized_only_when_that_is_asked_for(generate, monkeypatch, options, expected):
    heads = []
    monkeypatch.setattr("tinsmith.generation.weights.quantize_head", heads.append)
    assert (generate("--prompt", "tin", *options)[0], bool(heads)) == (0, expected)


def test_a_prompt_is_needed(generate):
    assert "give --prompt" in generate()[2]
