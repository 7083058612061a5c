"""The recipes of CONTRIBUTING.md still fit the code."""

import ast
import re

import pytest

from support.manual import ROOT, blocks

PAGE = ROOT / "CONTRIBUTING.md"
PYTHON = [block for block in blocks(PAGE) if block.language == "python"]
NEW_FILES = {block.file_name for block in blocks(PAGE)}


@pytest.mark.parametrize("block", PYTHON, ids=lambda each: each.line)
def test_a_recipes_python_runs(block):
    """Of the op, whose C++ is not built, only the imports do."""
    tree = ast.parse(block.text)
    if "softcap" in block.text:
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        tree.body = [node for node in imports if "softcap" not in ast.unparse(node)]
    exec(compile(tree, PAGE, "exec"), names := {})
    for folder, name in (("families/", "FAMILY"), ("objectives/", "OBJECTIVE")):
        assert (name in names) == (folder in block.file_name)


def test_the_headers_that_the_recipes_include_exist():
    included = set(re.findall(r'#include "(.*)"', PAGE.read_text("utf-8")))
    assert {f"csrc/{name}" for name in included if not (ROOT / "csrc" / name).exists()} < NEW_FILES
