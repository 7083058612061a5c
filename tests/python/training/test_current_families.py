"""Today's families as they are published, through the commands, against transformers and peft alone."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from tinsmith.cli import main
from tinsmith.models.layer_names import renamer

from support.mixtures import rounded_to
from support.published import END_OF_TURN_ID, load_published, publish, read_json
from support.runs import losses
from support.tiny_model import tiny_tokenizer

FAMILIES = (
    *("qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_vl", "gemma4", "gemma4_moe", "gemma4_unified", "gpt_oss"),
    *("mistral3", "lfm2", "smollm3", "deepseek_v3", "nemotron_h", "granitemoehybrid"),
)
QUESTIONS = ("?", "What is tin for?")
TOKENIZER = tiny_tokenizer()
ANSWER = [*TOKENIZER.encode("tin", add_special_tokens=False), END_OF_TURN_ID]


def prompt(question):
    return TOKENIZER.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True).input_ids


@torch.no_grad()
def mean_loss(model):
    """With each conversation in a row of its own."""
    rows = (torch.tensor([prompt(question) + ANSWER[:-1]]) for question in QUESTIONS)
    logits = torch.cat([model(row, use_cache=False).logits[0, -len(ANSWER) :] for row in rows])
    return float(functional.cross_entropy(logits, torch.tensor(ANSWER * len(QUESTIONS))))


@pytest.mark.parametrize("family", FAMILIES)
def test_qlora_is_planned_trains_every_layer_and_generates(family, finetune, capsys, recwarn, tmp_path):
    publish(family, "base")
    chats = ([{"role": "user", "content": each}, {"role": "assistant", "content": "tin"}] for each in QUESTIONS)
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    options = "--model base --data chat.jsonl --method lora --quantize nf4 --rank 2 --steps 1 --lr 2e-2 --dtype fp32"
    assert finetune(*options.split(), "--keep-checkpoints", 0)[0] == 0
    asked = [word for question in QUESTIONS for word in ("--prompt", question)]
    assert main(["generate", "--model", "run", "--device", "cpu", "--json", "--max-new-tokens", "4", *asked]) == 0
    answers = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert [str(each.message) for each in recwarn if each.category is UserWarning] == []

    base = load_published("base", attn_implementation="eager", experts_implementation="eager")
    rounded_to("nf4", base, map(renamer(base), read_json("run/final/tinsmith_adapter.json")["quantized"]))
    assert losses() == [pytest.approx(mean_loss(base), rel=1e-4)]
    trained = [key for key, each in load_file("run/final/adapter_model.safetensors").items() if each.any()]
    for layer in range(base.config.get_text_config().num_hidden_layers):
        assert any(f".layers.{layer}." in key and ".lora_B." in key for key in trained), layer
    model = peft.PeftModel.from_pretrained(base, "run/final")
    for question, answer in zip(QUESTIONS, answers, strict=True):
        start = torch.tensor([prompt(question)])
        tokens = model.generate(start, attention_mask=torch.ones_like(start), do_sample=False, max_new_tokens=4)
        assert answer == TOKENIZER.decode(tokens[0, start.shape[1] :], skip_special_tokens=True)
