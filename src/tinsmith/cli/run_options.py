"""The options of a run, which `finetune` and `plan` share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tinsmith.cli.data_options import add_data_options
from tinsmith.data.lengths import DEFAULT_SEQ_LEN
from tinsmith.data.options import flag
from tinsmith.data.sources import Source, read_source
from tinsmith.runs.config import KINDS, Options, as_names, as_path, overlay, read_config, settings_of
from tinsmith.runs.settings import CHOICES, DEFAULT_MAX_GRAD_NORM, SMALL_LLAMA, Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK_MODEL = "distilbert/distilgpt2"
SAMPLE = Path(__file__).with_name("demo_sample.jsonl")

# For each group of `--help`, its options' placeholders and meanings. Kinds, choices and defaults are in `Settings`.
_GROUPS: dict[str, dict[str, tuple[str | None, str]]] = {
    "the run": {
        "model": (
            "ID|DIR",
            f"a language model or a diffusion pipeline: a Hub name or a folder (default: {DEFAULT_MODEL})",
        ),
        "data": ("PATH", "a file, a folder (of text or of images) or a Hub data set (default: the demo's sample)"),
        "eval_data": ("PATH", "records to score and not to train on (default: a folder's validation file, or a share)"),
        "held_out": ("N", "records to hold out; 0 for none (default: a tenth, from 30 records on)"),
        "out": ("DIR", "a new or empty folder for the run (default: runs/DATA-N)"),
        "from_scratch": (None, "start from random weights: of --model's config, or else of a small Llama"),
        "resume": (None, "continue the run in --out from its last whole checkpoint"),
        "allow_changes": (
            None,
            "let --resume take another rate, schedule, decay, clipping, --state-bits, data or model",
        ),
    },
    "what is trained": {
        "objective": (None, "a language model's loss; auto is sft, the cross-entropy of the trained tokens"),
        "method": (None, "every weight, or an adapter"),
        "quantize": (
            None,
            "how an adapter's frozen base is stored (default: none, or as --model's adapter was trained)",
        ),
        "rank": ("N", "the adapter's rank (default: 16)"),
        "alpha": ("X", "the adapter's output is scaled by alpha / rank (default: twice the rank)"),
        "factor": ("N", "the size of LoKr's small Kronecker factor (default: 8)"),
        "target_layers": ("NAMES", "the layers to adapt, with commas between (default: every linear one but the head)"),
        "lora_dropout": ("X", "dropout on LoRA's input"),
        "dora": (None, "also learn a magnitude for each row, as DoRA does"),
    },
    "the optimizer": {
        "optimizer": (None, "the update rule"),
        "state_bits": (None, "bits for each value of optimizer state"),
        "lr": ("X", "the peak learning rate (default: 2e-5 for a full run with AdamW; else by method and rule)"),
        "weight_decay": ("X", "of matrices; norms and biases never decay"),
        "max_grad_norm": ("X", f"clip gradients to this norm; 0 for no clipping (default: {DEFAULT_MAX_GRAD_NORM:g})"),
    },
    "steps and batches": {
        "steps": ("N", "optimizer steps to take, in place of --epochs"),
        "epochs": ("N", "passes over the data (default: 1)"),
        "schedule": (None, "how the learning rate falls after the warm-up"),
        "warmup_steps": ("N", "steps over which the rate rises (default: a twentieth of the run)"),
        "min_lr": ("X", "the last step's rate (default: a tenth of --lr)"),
        "batch_size": ("N", "rows in each batch, which takes several passes if its rows are long"),
        "grad_accum": ("N", "batches in each step"),
        "seq_len": ("N", f"most tokens in a row (default: what each example needs, and {DEFAULT_SEQ_LEN} of text)"),
        "seed": ("N", "seeds the order of rows, new weights, dropout and rounding"),
    },
    "devices and memory": {
        "device": ("D", "mps, cuda, cuda:N or cpu (default: the first of these that there is)"),
        "dtype": (None, "of the weights; auto is bf16 where that is fast, else fp32"),
        "activation_checkpointing": (None, "recompute layers to save memory; auto does where memory is short"),
        "step_in_backward": (None, "free each gradient as soon as it is used; auto does if that changes no result"),
        "offload_dir": ("DIR", "keep the optimizer's state in files here"),
        "memory_limit": ("SIZE", "the memory to plan for, such as 24GB (default: the device's)"),
        "parallel": (None, "under torchrun: a whole model in each process, or a shard of it"),
    },
    "checkpoints and reports": {
        "save_every": ("N", "steps between checkpoints; 0 goes by time alone"),
        "save_minutes": ("X", "minutes between checkpoints; 0 goes by steps alone"),
        "keep_checkpoints": ("N", "how many of the newest are kept; 0 writes none"),
        "eval_every": ("N", "steps between held-out losses; 0 for none (default: a tenth of the run, at most 200)"),
        "patience": ("N", "stop after this many held-out losses without a new best; 0 never does"),
        "tensorboard": (None, "also log for TensorBoard, in the run's folder"),
    },
    "diffusion models": {
        "resolution": ("N", "images are scaled to about N x N pixels (default: the model's own size)"),
        "caption": ("TEXT", "for images that have none"),
        "held_out_images": ("N", "images that are scored and not trained on (default: a twentieth, from 5 images on)"),
        "train_text_encoder": (None, "also train the CLIP text encoders"),
        "vae_dtype": (None, "of the VAE; auto is as --dtype"),
        "text_encoder_dtype": (None, "of the text encoders; auto is as --dtype"),
        "cache_dir": ("DIR", "where latents and text embeddings are kept (default: in the user's cache)"),
        "sample_prompt": ("TEXT", "of the sample grids (default: the first captions)"),
        "sample_count": ("N", "images in each grid; 0 draws none"),
        "sample_every": ("N", "steps between grids; 0 for only the first and the last"),
        "sample_steps": ("N", "denoising steps for each of a grid's images"),
    },
}


def path_argument(text: str) -> Path:
    if not text:  # as from an unset shell variable; pathlib would take it for the working folder
        raise argparse.ArgumentTypeError("the path is empty; name a file or a folder")
    return as_path(text)


def model_argument(text: str) -> str:
    if not text.strip():  # likewise
        raise argparse.ArgumentTypeError("the name is empty; give a folder, or a model on the Hugging Face Hub")
    return text


_PARSERS: dict[type, Callable[[str], object]] = {Path: path_argument, tuple: as_names}


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that a configuration file or a saved run can lie underneath."""
    parser.add_argument(
        "--config", type=path_argument, metavar="FILE.toml", help="options from a file; flags win over it"
    )
    for title, options in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, (metavar, meaning) in options.items():
            kind, default = KINDS[name], getattr(Settings, name, None)
            how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if kind is not bool:
                how = {"type": _PARSERS.get(kind, kind), "metavar": metavar, "choices": CHOICES.get(name)}
            if name == "dtype":  # fp16 gets through, to be refused with the reason
                how |= {"choices": (*CHOICES[name], "fp16"), "metavar": "{auto,bf16,fp32}"}
            stated = default is None or kind is bool or "(default" in meaning
            group.add_argument(flag(name), help=meaning if stated else f"{meaning} (default: {default})", **how)
    add_data_options(parser)


def given_options(arguments: argparse.Namespace) -> Options:
    """What the user asked for, in the file and over it in flags."""
    flags = {name: value for name in KINDS if (value := getattr(arguments, name)) is not None}
    return overlay(read_config(arguments.config) if arguments.config else {}, flags)


def source_of(settings: Settings) -> Source:
    return read_source(settings.data, settings.data_options, settings.eval_data, holds_out=settings.held_out != 0)


def with_defaults(options: Options) -> Settings:
    model = SMALL_LLAMA if options.get("from_scratch") else DEFAULT_MODEL
    return settings_of({"model": model, "data": SAMPLE} | options)
