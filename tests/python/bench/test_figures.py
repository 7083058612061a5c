"""docs/figures.md against the records that its tables and charts are made from."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

from tinsmith.bench import BENCHMARKS

figures = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "figures.py")))
PAGE = figures.PAGE.read_text()
REMEDY = "run benchmarks/figures.py"


def test_the_tables_are_those_of_the_records():
    assert figures.rendered(PAGE) == PAGE, REMEDY


def test_the_charts_are_those_of_the_records():
    charts = [each for each in figures.blocks(PAGE) if each[0][2] == "chart" and each[1]]
    assert charts
    for block, records, units in charts:
        drawn = set(ElementTree.parse(figures.PAGE.parent / figures.chart_path(block)).getroot().itertext())
        for texts in figures.bars(records[0], units).values():
            assert {*texts, *filter(None, texts.values())} <= drawn, REMEDY


def test_every_record_and_every_benchmark_is_on_the_page():
    shown = {(block[3], block[4]) for block, _, _ in figures.blocks(PAGE)}
    files = figures.RESULTS.glob("*.jsonl")
    assert {(path.stem, each["benchmark"]) for path in files for each in figures.current(path)} <= shown
    assert {benchmark for _, benchmark in shown} == set(BENCHMARKS)


def test_a_later_table_replaces_an_earlier_one_only_if_it_has_figures(tmp_path):
    rows = [{"milliseconds": 1.0}, {"milliseconds": 2.0}, {"note": "fails here"}]
    path = tmp_path / "results.jsonl"
    path.write_text("\n".join(json.dumps({"benchmark": "glu", "case": "", "rows": [row]}) for row in rows))
    assert [each["rows"] for each in figures.current(path)] == [[rows[1]]]
