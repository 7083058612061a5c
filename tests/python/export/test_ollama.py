"""`--format ollama`, in an Ollama server of the test's own on the loopback address."""

import json
from pathlib import Path

import pytest
import torch

from support.chat_corpus import source_of
from support.consumers import needs_ollama
from support.model_servers import serving_ollama
from support.published import change_json, load_published, publish
from support.tiny_model import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer

# Model-written, each with the trait of a published template that is named.
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "a default system message, and characters that Go and a Modelfile quote": (
        '{% if messages[0].role != \'system\' %}{{ \'<|start|>Say """tin""" {{ .x }} \\\\ é\\r\\n\' }}{% endif %}'
        "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}<|start|>assistant <think>\n"
    ),
    "the system message in the last question": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    "today's date": "{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE.removeprefix("{{ bos_token }}"),
}
ROLES = {"s": "system", "u": "user", "a": "assistant"}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving_ollama(tmp_path_factory.mktemp("ollama")) as client:
        yield client


def conversation(roles):
    return [{"role": ROLES[role], "content": f"Tin {index}?"} for index, role in enumerate(roles)]


@needs_ollama
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_renders_conversations_as_the_chat_template_does(name, ollama, export):
    tokenizer = tiny_tokenizer(chat_template=TEMPLATES[name])
    export(
        save_tiny_model("base", tokenizer=tokenizer, max_position_embeddings=512), "--out", "out", "--format", "ollama"
    )
    ollama.create("rendered", "out")
    for roles in ("u", "su", "uau", "suauauau"):
        expected = tokenizer.apply_chat_template(conversation(roles), tokenize=False, add_generation_prompt=True)
        rendered = ollama.chat("rendered", conversation(roles), _debug_render_only=True)["_debug_info"]
        assert rendered["rendered_template"] == expected.removeprefix("<s>")
    tokens = tokenizer(expected, add_special_tokens=False).input_ids
    assert ollama.chat("rendered", conversation(roles))["prompt_eval_count"] == len(tokens)  # so one BOS, or none


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties} | ({"required": [min(properties)]} if properties else {})
    return {
        "type": "function",
        "function": {"name": name, "description": 'Is "a" < b, & é: {}?', "parameters": parameters},
    }


def calling(*arguments, **fields):
    calls = [{"type": "function", "function": {"name": "weigh", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


_METAL = {"type": "string", "description": "Its name", "enum": ["tin", "zinc"]}
TOOLS = [tool("weigh", metal=_METAL, sizes={"type": "array", "items": {"type": "number"}}), tool("melt")]
RESULT = {"role": "tool", "content": '41 "g"', "name": "weigh", "tool_name": "weigh"}
REASONING = dict.fromkeys(("thinking", "reasoning_content"), "Hm.")
ONE_CALL = [*conversation("su"), calling({"metal": 'a\\"<é>, b', "sizes": [1, 2.5, {"a": []}]}, **REASONING), RESULT]
LOOPS = [
    conversation("u"),
    ONE_CALL,
    [*conversation("uau"), calling({}), RESULT, calling({"metal": "tin"}, content="Again."), RESULT],
    [*ONE_CALL, {"role": "assistant", "content": "Light.", **REASONING}, *conversation("u")],
]
PARALLEL = [*conversation("u"), calling({"metal": "tin"}, {"metal": "zinc"}), RESULT, RESULT]
# As a run without reasoning saves its template.
NOT_THINKING = "{%- if enable_thinking is not defined %}{%- set enable_thinking = false %}{%- endif %}"


def exported_with(template, family, ollama, export):
    """Ollama then has it as "chat". Returns the tokenizer, and what the export said."""
    tokenizer = tiny_tokenizer(chat_template=template, adds_bos=False)
    errors = export(publish(family, "base", tokenizer=tokenizer), "--out", "out", "--format", "ollama")
    ollama.create("chat", "out")
    return tokenizer, errors


def assert_same_prompt(tokenizer, ollama, messages, tools=None, think=None):
    switch = {} if think is None else {"enable_thinking": think}
    expected = tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True, **switch)
    reply = ollama.chat("chat", messages, tools=tools, think=think, truncate=False, _debug_render_only=True)
    assert reply["_debug_info"]["rendered_template"] == expected


@needs_ollama
@pytest.mark.parametrize(
    ("name", "family", "thinks"),
    [
        ("qwen2_5", "qwen2", False),
        ("qwen3", "qwen3", True),
        ("qwen3_5_think", "qwen3_5_text", True),
        ("llama3_1", "llama-3", False),
    ],
)
def test_ollama_renders_tools_and_thinking_as_a_published_template_does(name, family, thinks, ollama, export):
    tokenizer, errors = exported_with(source_of(name), family, ollama, export)
    assert "Ollama sorts a tool's parameters" in errors
    assert set(ollama.ask("show", model="chat")["capabilities"]) == {"completion", "tools", *["thinking"] * thinks}
    for think in (None, True, False) if thinks else (None,):
        assert_same_prompt(tokenizer, ollama, conversation("suau"), think=think)
        for messages in LOOPS if name == "llama3_1" else [*LOOPS, PARALLEL]:  # Llama's template refuses that one
            assert_same_prompt(tokenizer, ollama, messages, TOOLS, think)


@needs_ollama
@pytest.mark.parametrize(("name", "family"), [("qwen3", "qwen3"), ("qwen3_5_think", "qwen3_5_text")])
def test_a_run_without_reasoning_is_not_asked_to_think(name, family, ollama, export):
    tokenizer, errors = exported_with(NOT_THINKING + source_of(name), family, ollama, export)
    assert "in Ollama it cannot be turned on" in errors
    assert_same_prompt(tokenizer, ollama, conversation("u"))
    assert_same_prompt(tokenizer, ollama, ONE_CALL, TOOLS)


@needs_ollama
@pytest.mark.parametrize("start", ["", NOT_THINKING.replace("false", "true")], ids=["not thinking", "thinking"])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v7"], ids=["small", "large"])
def test_ollama_s_own_renderer_is_chosen_to_suit_the_template(name, start, ollama, export):
    template = start + source_of(name).replace("bos_token", "'<bos>'")
    tokenizer, errors = exported_with(template, "gemma4_moe", ollama, export)
    assert "with its own code" in errors
    assert_same_prompt(tokenizer, ollama, conversation("suau"))
    assert_same_prompt(tokenizer, ollama, ONE_CALL, TOOLS)


@needs_ollama
def test_tools_that_go_cannot_render_are_named_and_left_out(ollama, export):
    tokenizer, errors = exported_with(source_of("gptoss"), "gpt_oss", ollama, export)
    assert "warning: the Modelfile has no tools" in errors
    assert_same_prompt(tokenizer, ollama, conversation("suau"))


@needs_ollama
def test_ollama_parses_the_reasoning_and_the_call_that_a_run_was_taught(ollama, finetune, export):
    template = (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}<|start|>{{ m.role[0] }}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>a{% endif %}"
    )
    save_tiny_model("base", tokenizer=tiny_tokenizer(chat_template=template), max_position_embeddings=512)
    tools, question = [tool("weigh", metal={"type": "string"})], conversation("u")
    record = {"messages": [*question, calling({"metal": "tin"}, reasoning_content="Hm.")], "tools": tools}
    Path("calls.jsonl").write_text(json.dumps(record) + "\n")
    finetune("--data", "calls.jsonl", "--steps", 150, "--lr", 4e-3, "--seq-len", 512)
    export("run", "--out", "out", "--format", "ollama")
    ollama.create("chat", "out")
    message = ollama.chat("chat", question, tokens=100, tools=tools)["message"]
    (call,) = [each["function"] for each in message["tool_calls"]]
    assert (message["thinking"], message["content"]) == ("Hm.", "")
    assert (call["name"], call["arguments"]) == ("weigh", {"metal": "tin"})


@needs_ollama
@pytest.mark.parametrize("family", ["llama-3", "qwen3_5"])  # Ollama runs one in llama.cpp, and one in its own engine
def test_ollama_gives_a_run_s_answer_and_stops(family, ollama, finetune, export):
    publish(family, "base")
    change_json("base/generation_config.json", eos_token_id=1, temperature=0.6, top_k=20)
    finetune("--steps", 12, "--lr", 1e-2)
    messages = [{"role": "user", "content": "?"}]
    prompt = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        answer = load_published("run/final").generate(**prompt, max_new_tokens=8, do_sample=False)
    assert tiny_tokenizer().decode(answer[0, prompt.input_ids.shape[1] :]) == "tin<|end|>"
    assert "ollama create NAME -f out/Modelfile" in export(
        "run", "--out", "out", "--format", "ollama", "--dtype", "q8_0"
    )
    ollama.create(family, "out")
    reply = ollama.chat(family, messages)
    assert (reply["message"]["content"], reply["done_reason"]) == ("tin", "stop")
    parameters = {tuple(line.split()) for line in ollama.ask("show", model=family)["parameters"].splitlines()}
    assert parameters >= {("stop", '"<|end|>"'), ("temperature", "0.6"), ("top_k", "20"), ("repeat_penalty", "1")}


def test_a_template_that_ollama_cannot_follow_is_refused(export):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}"
    base = save_tiny_model("base", tokenizer=tiny_tokenizer(chat_template=numbered))
    assert "--format gguf" in export(base, "--out", "out", "--format", "ollama", status=2)
    assert not Path("out").exists()
