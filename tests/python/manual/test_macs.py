"""The page on Macs says what the plan says. Planning is slow, so one cell stands for the rest."""

import runpy

import pytest
from transformers import LlamaConfig

from support.manual import DOCS, ROOT, sections, table_rows


def test_the_recipes_and_a_cell_are_the_tools(tmp_path):
    tool = runpy.run_path(str(ROOT / "tools" / "mac_table.py"))
    page = sections(DOCS / "macs.md")
    recipes = {row["Recipe"]: row["Options"].strip("`") for row in table_rows(page[""]) if "Recipe" in row}
    assert list(recipes.items()) == list(tool["RECIPES"].items())

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True).save_pretrained(tmp_path)
    recipe, peak = table_rows(page["language-models"])[0]["Llama-3.2-1B"].split(", ")
    assert tool["planned_peak"](str(tmp_path), recipe) / 2**30 == pytest.approx(float(peak), abs=0.1)
