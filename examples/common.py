"""What the three fine-tuning examples share: their options, a pretrained model, and a text cut into rows."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinsmith


def read_options(description, *, resumable=False):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/example"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--offload-dir", type=Path, help="keep the optimizer's state on disk, in this folder")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    if resumable:
        parser.add_argument("--save-every", type=int, default=50)
        parser.add_argument("--resume", help="a checkpoint's folder")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


def load_model(options):
    """In bf16, with no fp32 copy: the optimizer's stochastic rounding keeps the small updates."""
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    tinsmith.patch(model)
    return model.train()


def load_rows(options):
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text("utf-8")))
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has fewer than {options.length} tokens; lower --length")
    return tokens.unfold(0, options.length, options.length)


def batch_at(step, rows, size):
    """It depends on the step alone, so a resumed run sees what the unbroken one did."""
    return rows[torch.randint(len(rows), (size,), generator=torch.Generator().manual_seed(step))]
