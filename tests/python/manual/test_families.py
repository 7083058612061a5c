"""The table of families is that of the sweep's records."""

import json
import runpy

import pytest
import transformers

from support import sweep
from support.every_model import eager_twin, model_types
from support.manual import ROOT

TOOL = runpy.run_path(str(ROOT / "tools" / "sweep_families.py"))
RESULTS = json.loads(TOOL["RECORDS"].read_text())


def test_the_page_shows_the_records():
    assert TOOL["PAGE"].read_text("utf-8").partition(TOOL["START"])[2] == TOOL["tables"](RESULTS)


def test_no_type_gives_a_wrong_result_or_fails_only_when_patched():
    failures = {name: TOOL["failure_of"](record) for name, record in RESULTS["types"].items()}
    assert [name for name, failure in failures.items() if failure in ("differs", "fails")] == []


@pytest.mark.parametrize("name", ["cohere", "minimax", "qwen3_5_moe_text"])  # the last has every kind of part
def test_a_record_is_what_the_sweep_finds_now(name):
    if RESULTS["transformers"] != transformers.__version__:
        pytest.skip("the sweep ran on another version of transformers")
    assert sorted(RESULTS["types"]) == model_types()
    eager, stored = eager_twin(name), RESULTS["types"][name]
    found = sweep.compare(eager, *sweep.expected_of(eager))
    assert TOOL["failure_of"](found) is None
    assert [found[key] for key in ("fused", "left", "packs")] == [stored[key] for key in ("fused", "left", "packs")]
