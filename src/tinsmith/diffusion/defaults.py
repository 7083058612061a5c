"""The defaults of an image model's run: those on which diffusers' scripts, kohya's sd-scripts and ai-toolkit agree.

This module is light, since every run's options pass through it.
"""

import os
from contextlib import suppress
from dataclasses import replace

from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.errors import UsageError
from tinsmith.models.files.folders import local_folder, read_json
from tinsmith.runs.config import Options, overlay, settings_of
from tinsmith.runs.settings import CHOICES, Settings

_STEPS = 1000
_RANK = 16
# Of a language model's rate, which follows the optimizer. With AdamW that gives 1e-4 for LoRA, and 1e-5 in full.
_RATE_SHARE = 0.5
DESCRIPTION = (
    f"Their defaults differ: LoRA with alpha equal to the rank, {_STEPS:,} steps of one image, and a constant rate, "
    "which with AdamW is 1e-4, or 1e-5 in full."
)


def is_image_run(options: Options) -> bool:
    """A file is never a set of images, which spares most other runs a request to the Hub."""
    return "model" in options and not os.path.isfile(options.get("data", "")) and is_pipeline(options["model"])  # noqa: PTH113


def image_settings(options: Options, *, saved: bool = False) -> Settings:
    """Fill in what the options leave open.

    Those that a run `saved` get no defaults: it keeps the length, the scale and the rows that it began with.
    """
    if saved:
        return settings_of({"plain_images": True} | options)  # which is how runs from before that option read theirs
    continued = _method_of_adapter(options["model"])
    method = options.get("method") or continued or ("full" if options.get("from_scratch") else "lora")
    defaults = {"method": method, "steps": _STEPS, "batch_size": 1, "train_text_encoder": "text_encoder_lr" in options}
    if method == "lora" and not continued:
        defaults["alpha"] = float(options.get("rank", _RANK))
    if options.get("from_scratch"):
        return settings_of(overlay(defaults, options))
    if not options.keys() & {"schedule", "min_lr"}:
        defaults |= {"schedule": "constant", "warmup_steps": 0}
    settings = settings_of(overlay(defaults, options))
    return settings if "lr" in options or method == "lokr" else replace(settings, lr=_RATE_SHARE * settings.lr)


def _method_of_adapter(model: str) -> str | None:
    """None unless the model is an adapter that can be trained further, or a checkpoint of one."""
    if (folder := local_folder(model)) is None:
        return None
    method = None
    with suppress(UsageError, LookupError, TypeError):
        method = read_json(folder / "checkpoint.json")["options"]["method"]
    with suppress(UsageError):
        method = str(read_json(folder / "adapter_config.json").get("peft_type")).lower()
    return method if method in CHOICES["method"] and method != "full" else None
