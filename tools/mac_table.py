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
    "On disk": "--step-in-backward on --offload-dir state",
    "LoRA": "--method lora",
    "int8": "--method lora --quantize int8",
    "NF4": "--method lora --quantize nf4",
}
SHARE = 0.9  # of what Metal grants; above it, the plan says "barely"


@functools.cache
def planned_total(model: str, recipe: str) -> int:
    if model in PUBLISHED:
        with tempfile.TemporaryDirectory() as folder:
            published_config(model).save_pretrained(folder)
            return planned_total(folder, recipe)
    rows = "--batch-size 1" if is_pipeline(model) else "--batch-size 1 --seq-len 2048"
    # A Mac that everything fits, so that no time goes into looking for remedies.
    options = f"{rows} --method full {RECIPES[recipe]} --activation-checkpointing on --mac 1TB --json"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := tinsmith(["plan", "--model", model, *options.split()]):
            raise SystemExit(status)
    return int(json.loads(output.getvalue())["total_bytes"])


def cell(model: str, mac: int) -> str:
    share = metal_share(mac * GIB)
    for usable, recipes, remark in ((SHARE * share, RECIPES, ""), (share, ["NF4"], ", barely")):
        for recipe in recipes:
            if (total := planned_total(model, recipe)) <= usable:
                return f"{recipe}, {total / GIB:.1f}{remark}"
    return "No room"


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
