"""Tiny stand-ins for the files, models and variables that the manual's examples take as given."""

import builtins
import importlib
import json
import math
import pkgutil
from pathlib import Path

import torch
from transformers import TrainingArguments

import tinsmith

from support.tiny_model import VOCABULARY_SIZE, save_tiny_model, tiny_model, tiny_tokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPELINE = "stabilityai/stable-diffusion-xl-base-1.0"
_METALS = {"bronze": "Copper and tin.", "brass": "Copper and zinc.", "steel": "Iron and carbon."}


def _text(text):
    return lambda path: path.write_text(text)


def _chat(path):
    for name, answer in _METALS.items():
        messages = [{"role": "user", "content": f"What is {name}?"}, {"role": "assistant", "content": answer}]
        with path.open("a") as file:
            print(json.dumps({"messages": messages}), file=file)


def _language_model(path):
    save_tiny_model(path, num_hidden_layers=1, max_position_embeddings=2048)


def _pipelines():
    return importlib.import_module("support.pipelines")  # few pages need diffusers, which is slow to import


def _photos(path):
    _pipelines().write_images(path, [(40, 40)] * 2)


def _scans(path):
    path.mkdir()
    for number in (1, 2):
        importlib.import_module("support.pictures").shape(number).save(path / f"{number}.png")


# A folder that has a Hub model's name is taken in its place, so the examples run as they are written.
FILES = {
    SMALL_MODEL: _language_model,
    "mistralai/Mistral-7B-v0.1": _language_model,
    "Qwen/Qwen3.5-9B": _language_model,
    PIPELINE: lambda path: _pipelines().pipeline("sdxl").save_pretrained(path),
    "Qwen/Qwen3.5-4B": lambda path: importlib.import_module("support.pictures").publish_seeing("qwen3_5", path),
    "scans": _scans,
    "chat.jsonl": _chat,
    "pairs.csv": _text("prompt,completion\n" + "".join(f"{name},{answer}\n" for name, answer in _METALS.items())),
    "book.txt": _text("The tin is cut, and the tin is bent.\n" * 2),
    "questions.txt": _text("What is bronze?\nWhat is brass?\n"),
    "train.py": _text("import torch\n\ntorch.ones(2).sum()\n"),
    "photos": _photos,
    "other-photos": _photos,
}


def provide_files(text):
    """Makes, in the working folder, those that the text names and that are not there yet."""
    for name, make in FILES.items():
        if name in text and not Path(name).exists():
            make(Path(name))


def _leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def _optimizer(given):
    optimizer = tinsmith.optim.AdamW(given["model"].parameters())
    given["loss_of"](given["tokens"]).backward()
    optimizer.step()
    return optimizer


def _arguments(_):
    return TrainingArguments("trained", max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True)


def _pairs(_):
    rows = [{"prompt": f"What is {name}?", "chosen": answer, "rejected": "Wood."} for name, answer in _METALS.items()]
    return importlib.import_module("datasets").Dataset.from_list(rows)


_IMPORTED = {
    "AutoModelForCausalLM": "transformers:AutoModelForCausalLM",
    "Trainer": "transformers:Trainer",
    "cross_entropy": "torch.nn.functional:cross_entropy",
    "dcp": "torch.distributed.checkpoint",
    "get_state_dict": "torch.distributed.checkpoint.state_dict:get_state_dict",
    "set_state_dict": "torch.distributed.checkpoint.state_dict:set_state_dict",
    "peft": "peft",
    "lightning": "lightning",
    "trl": "trl",
}
_MADE = {
    "model": lambda _: tiny_model(),
    "pairs": _pairs,
    "loader": lambda given: torch.utils.data.DataLoader(given["tokens"]),
    "other": lambda _: tiny_model(seed=1),
    "pipeline": lambda _: _pipelines().pipeline("sd"),
    "tokenizer": lambda _: tiny_tokenizer(),
    "seq_len": lambda _: 32,
    "tokens": lambda _: torch.randint(VOCABULARY_SIZE, (1, 8)),
    "batches": lambda given: [given["tokens"]] * 2,
    "data": lambda given: [{"input_ids": row, "labels": row} for row in given["tokens"]],
    "loss_of": lambda given: lambda batch: given["model"](input_ids=batch, labels=batch).loss,
    "arguments": _arguments,
    "optimizer": _optimizer,
    "scheduler": lambda given: torch.optim.lr_scheduler.ConstantLR(given["optimizer"]),
    "parameters": lambda given: given["model"].parameters(),
    "body": lambda given: given["model"].model.layers.parameters(),
    "embeddings": lambda given: given["model"].model.embed_tokens.parameters(),
    "groups": lambda given: [{"params": given["body"]}, {"params": given["embeddings"]}],
    "hidden": lambda _: _leaf(1, 8, 16),
    "ids": lambda _: torch.arange(8)[None] // 4,
    "norm": lambda _: torch.nn.RMSNorm(16),
    "head": lambda _: torch.nn.Linear(16, VOCABULARY_SIZE),
    **dict.fromkeys(("q", "k", "v"), lambda _: _leaf(1, 2, 8, 16)),
    **dict.fromkeys(("cos", "sin"), lambda _: torch.ones(8, 8)),
    **dict.fromkeys(("gate", "up", "down"), lambda _: torch.nn.Linear(16, 16)),
}


class Given(dict):
    """A snippet's globals. Each is made when it is first read."""

    def __init__(self):
        super().__init__(torch=torch, tinsmith=tinsmith, math=math, Path=Path, __name__="manual", __builtins__=builtins)

    def __missing__(self, name):
        self[name] = pkgutil.resolve_name(_IMPORTED[name]) if name in _IMPORTED else _MADE[name](self)
        return self[name]
