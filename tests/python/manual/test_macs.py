"""What the manual says about Macs."""

import re
import runpy

import pytest
from transformers import LlamaConfig

from support.manual import DOCS, PAGES, ROOT, sections, table_rows


def test_the_recipes_and_a_cell_are_the_tools(tmp_path):
    """Planning is slow, so one cell of each table stands for the rest."""
    tool = runpy.run_path(str(ROOT / "tools" / "mac_table.py"))
    page = sections(DOCS / "memory.md")
    recipes = {row["Recipe"]: row["Options"].strip("`") for row in table_rows(page[""]) if "Recipe" in row}
    assert list(recipes.items()) == list(tool["RECIPES"].items())

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True).save_pretrained(tmp_path)
    recipe, total = table_rows(page["llama-and-mistral"])[0]["Llama-3.2-1B"].split(", ")
    assert tool["planned_total"](str(tmp_path), recipe) / 2**30 == pytest.approx(float(total), abs=0.1)
    cells = table_rows(page["language-models"])[2]
    assert list(cells)[2:] == list(tool["PUBLISHED"])
    recipe, total = cells["gpt-oss-20b"].split(", ")
    assert tool["planned_total"]("gpt-oss-20b", recipe) / 2**30 == pytest.approx(float(total), abs=0.1)
    streamed = table_rows(page["language-models"])[1]["gpt-oss-20b"]
    assert streamed.startswith("Streamed")
    assert tool["nf4_cell"]("gpt-oss-20b", 16) == streamed


def test_only_one_page_and_the_readme_say_that_nothing_has_run_on_a_mac():
    statement = re.compile(r"\b(nothing|none|not|no)\b[^.|]* run on (a Mac|Apple)", re.IGNORECASE)
    counts = {page.name: len(statement.findall(" ".join(page.read_text("utf-8").split()))) for page in PAGES}
    assert {name: count for name, count in counts.items() if count} == {"README.md": 1, "metal.md": 1}
