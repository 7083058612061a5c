"""A run is prompted as it was trained, with the template's variables and with tools."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tinsmith.generation.generator import Generator
from tinsmith.generation.prompts import Chat, Prompter
from tinsmith.generation.text import TextStream
from tinsmith.language.task import LanguageTask
from tinsmith.models.opening import open_model

from support.chat_corpus import FUNCTION, SHAPES, tokenizer_for
from support.runs import assert_refused
from support.tiny_model import save_tiny_model


def save_model(name):
    tokenizer = tokenizer_for(name)
    return save_tiny_model("base", tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=4096)


@pytest.fixture
def seen(monkeypatch):
    """The prompt of the first row that is trained on, and each that generation is given."""
    prompts, follow, stream = [], LanguageTask.follow, Generator.stream

    def following(task, plan):
        row = task._dataset.train.example(0)
        prompts.append(row.tokens[: row.trained.argmax()].tolist())
        follow(task, plan)

    monkeypatch.setattr(LanguageTask, "follow", following)
    monkeypatch.setattr(Generator, "stream", lambda *given: prompts.append(given[1][0].tokens) or stream(*given))
    return prompts


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("qwen3", "one turn", ()),
        ("qwen3_5_nothink", "reasoning", ()),
        ("qwen3_8", "reasoning", ("--template-option", "reasoning_effort=low", "--method", "lora")),
        ("glm4_7", "one turn", ("--template-option", "enable_thinking=True")),
        ("qwen2_5", "one call", ()),
    ],
)
def test_generate_and_transformers_prompt_a_run_as_it_was_trained(command, seen, name, shape, options):
    record = SHAPES[shape][0]
    Path("a.jsonl").write_text(json.dumps(record))
    Path("tools.json").write_text(json.dumps([FUNCTION]))
    assert command("finetune", "--model", save_model(name), "--data", "a.jsonl", "--out", "run", *options)[0] == 0
    tools = ("--tools", "tools.json") if "tools" in record else ()
    question = record["messages"][:1]
    assert (
        command("generate", "--model", "run", "--prompt", question[0]["content"], "--max-new-tokens", 1, *tools)[0] == 0
    )
    tokenizer = AutoTokenizer.from_pretrained("run/final")
    assert (
        seen
        == [tokenizer.apply_chat_template(question, record.get("tools"), add_generation_prompt=True)["input_ids"]] * 2
    )
    assert "Does tin melt" not in Path("run/summary.json").read_text()


def test_generate_takes_the_templates_variables(command, seen):
    asking = ("generate", "--model", save_model("qwen3"), "--prompt", "q", "--max-new-tokens", 1)
    assert command(*asking, "--template-option", "enable_thinking=false")[0] == 0
    assert tokenizer_for("qwen3").decode(seen[0]).endswith("assistant\n<think>\n\n</think>\n\n")
    assert_refused(command(*asking, "--template-option", "enable_thinking"), "as KEY=VALUE")
    assert_refused(command(*asking, "--template-option", "a=1", "--raw"), "which --template-option needs")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (json.dumps({"tools": [FUNCTION]}), "leaves out the tools; leave out --tools"),
        ("[]", "does not list tools"),
        ("{", "line 1"),
    ],
)
def test_tools_that_cannot_be_given_are_refused(command, chat_model, content, words):
    Path("tools.json").write_text(content)
    assert_refused(command("generate", "--model", chat_model, "--prompt", "q", "--tools", "tools.json"), words)


def test_the_markers_of_reasoning_and_calls_are_printed(command):
    files = open_model(str(save_model("gemma4_v10")))
    request = Prompter(files, 9, (), Chat()).request("q")
    written = "<|channel>thought\nhm<channel|><|tool_call>call:f{}<tool_call|>"
    stream = TextStream(files.tokenizer, shown=request.markers)
    assert "".join(map(stream.add, files.tokenizer.encode(written + "<|turn>"))) == written


def test_a_continued_text_shows_its_markers_too(command):
    files = open_model(str(save_model("gemma4_v10")))
    stream = TextStream(files.tokenizer, shown=Prompter(files, 9, (), None).request("q").markers)
    written = "a<|channel>b<channel|>c"
    tokens = [*files.tokenizer.encode(written), files.tokenizer.eos_token_id]
    assert "".join(map(stream.add, tokens)) == written
