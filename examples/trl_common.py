"""What the two examples with trl share: their options, a quantized model, and prompts."""

import argparse
from pathlib import Path

import datasets
import peft
from transformers import AutoTokenizer

import tinsmith


def read_options(description, *, with_teacher=False):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path, help="a text file with a prompt on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    if with_teacher:
        parser.add_argument("--teacher", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/example"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--batch-size", type=int, default=4, help="answers in a step")
    parser.add_argument("--length", type=int, default=64, help="most tokens in an answer")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    options = parser.parse_args()
    if not options.prompts.is_file():
        parser.error(f"{options.prompts} is not a file")
    return options


def load_quantized(name, options, *, with_adapter):
    model = tinsmith.from_pretrained(name, quantize="nf4", device="cpu" if options.cpu else tinsmith.device())
    if with_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    tinsmith.patch(model)
    return model


def load_tokenizer(options):
    return AutoTokenizer.from_pretrained(options.model, padding_side="left")


def read_prompts(options):
    lines = filter(str.strip, options.prompts.read_text("utf-8").splitlines())
    return datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": line}]} for line in lines])


def shared_arguments(options):
    """The model computes in its own dtype, so there is no autocast."""
    return {
        "output_dir": options.out,
        "max_steps": options.steps,
        "learning_rate": options.lr,
        "per_device_train_batch_size": options.batch_size,
        "max_completion_length": options.length,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": options.cpu,
    }
