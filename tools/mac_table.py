"""Prints a table of docs/memory.md: for each size of Mac, the first recipe whose plan leaves a tenth to spare.

    python tools/mac_table.py "Gemma 4 12B" "Llama-3.2-1B=meta-llama/Llama-3.2-1B" "Mine=path/to/folder"

Only the models' configurations are read. Those of tinsmith/models/published.py are known by name, and are the default.
"""

import argparse
import contextlib
import functools
import io
import json
import tempfile
from typing import Any

from tinsmith.allocators import metal_share
from tinsmith.cli import main as tinsmith
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.models.published import PUBLISHED, published_config
from tinsmith.sizes import GIB

MACS = (8, 16, 24, 32, 36, 48, 64, 96, 128)
RECIPES = {
    "Full": "",
    "In backward": "--step-in-backward on",
    "4-bit": "--step-in-backward on --state-bits 4",
    "Adafactor": "--optimizer adafactor",
    "Adafactor on int8": "--optimizer adafactor --quantize int8",
    "LoRA": "--method lora",
    "int8": "--method lora --quantize int8",
    "NF4": "--method lora --quantize nf4",
}
LANGUAGE_ONLY = ("Adafactor on int8",)
SHARE = 0.9  # of what Metal grants; above it, the plan says "barely"


@functools.cache
def planned(model: str, recipe: str, mac: str) -> dict[str, Any]:
    if model in PUBLISHED:
        with tempfile.TemporaryDirectory() as folder:
            published_config(model).save_pretrained(folder)
            return planned(folder, recipe, mac)
    rows = "--batch-size 1" if is_pipeline(model) else "--batch-size 1 --seq-len 2048"
    options = f"{rows} --method full {RECIPES[recipe]} --activation-checkpointing on --mac {mac} --json"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := tinsmith(["plan", "--model", model, *options.split()]):
            raise SystemExit(status)
    return dict(json.loads(output.getvalue()))


def planned_total(model: str, recipe: str) -> int:
    """On a Mac that everything fits, so that nothing streams and no time goes into looking for remedies."""
    return int(planned(model, recipe, "1TB")["total_bytes"])


def nf4_cell(model: str, mac: int) -> str:
    """For a Mac on which no recipe leaves a tenth to spare with all its weights in memory."""
    share, name, total = metal_share(mac * GIB), "NF4", planned_total(model, "NF4")
    if total > share:
        plan = planned(model, "NF4", f"{mac}GB")
        if not plan["fits"]:
            return "No room"
        name, total = "Streamed" if plan["streamed_layers"] else name, plan["total_bytes"]
    return f"{name}, {total / GIB:.1f}{', barely' * (total > SHARE * share)}"


def cell(model: str, mac: int) -> str:
    is_for_images = model not in PUBLISHED and is_pipeline(model)
    for recipe in (each for each in RECIPES if not (is_for_images and each in LANGUAGE_ONLY)):
        if (total := planned_total(model, recipe)) <= SHARE * metal_share(mac * GIB):
            return f"{recipe}, {total / GIB:.1f}"
    return nf4_cell(model, mac)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(PUBLISHED), metavar="[TITLE=]MODEL")
    models = {each.partition("=")[0]: each.split("=", 1)[-1] for each in parser.parse_args().models}
    columns = {
        "Mac": [f"{mac} GB" for mac in MACS],
        "Metal grants": [f"{metal_share(mac * GIB) / GIB:.1f}" for mac in MACS],
        **{title: [cell(model, mac) for mac in MACS] for title, model in models.items()},
    }
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for cells in zip(*columns.values(), strict=True):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
