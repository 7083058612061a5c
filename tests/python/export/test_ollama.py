"""`--format ollama`, in an Ollama server of the test's own on the loopback address."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch

from support.consumers import needs_ollama, run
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
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Ollama:
    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        settings = {"HOME": str(folder), "OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1"}
        self.environment = {"PATH": os.environ["PATH"], **settings}

    def ask(self, path, **request):
        body = json.dumps(request).encode() if request else None
        try:
            with _DIRECT.open(f"http://{self.address}/api/{path}", body, timeout=120) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def create(self, name, folder):
        run("ollama", "create", name, "-f", Path(folder, "Modelfile"), env=self.environment)

    def chat(self, name, messages, **request):
        options = {"temperature": 0, "num_predict": 12, "num_thread": 1}
        return self.ask("chat", model=name, messages=messages, stream=False, options=options, **request)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    client = Ollama(folder := tmp_path_factory.mktemp("ollama"))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=client.environment, stdout=log, stderr=log)
    try:
        for _ in range(600):
            try:
                client.ask("version")
                break
            except OSError:
                time.sleep(0.1)
        yield client
    finally:
        server.terminate()
        server.wait(60)


def conversation(roles):
    return [{"role": ROLES[role], "content": f"Tin {index}?"} for index, role in enumerate(roles)]


@needs_ollama
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_words_conversations_as_the_chat_template_does(name, ollama, export):
    tokenizer = tiny_tokenizer(chat_template=TEMPLATES[name])
    export(
        save_tiny_model("base", tokenizer=tokenizer, max_position_embeddings=512), "--out", "out", "--format", "ollama"
    )
    ollama.create("worded", "out")
    for roles in ("u", "su", "uau", "suauauau"):
        expected = tokenizer.apply_chat_template(conversation(roles), tokenize=False, add_generation_prompt=True)
        rendered = ollama.chat("worded", conversation(roles), _debug_render_only=True)["_debug_info"]
        assert rendered["rendered_template"] == expected.removeprefix("<s>")
    tokens = tokenizer(expected, add_special_tokens=False).input_ids
    assert ollama.chat("worded", conversation(roles))["prompt_eval_count"] == len(tokens)  # so one BOS, or none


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
