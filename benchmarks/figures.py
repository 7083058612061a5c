"""Writes the tables and charts of docs/figures.md from the records in benchmarks/results/.

    tinsmith bench step --save benchmarks/results/h100.jsonl && python benchmarks/figures.py

Of a file's tables with the same benchmark and case, the last that has figures counts, and the others are removed.
In the page, `<!-- table FILE BENCHMARK | UNIT | UNIT -->` opens a table, which shows all units if none is named.
`chart` in place of `table` also draws its first case.
"""

import json
import re
from pathlib import Path
from typing import Any

from tinsmith.bench.harness import Row

ROOT = Path(__file__).parents[1]
PAGE, RESULTS = ROOT / "docs" / "figures.md", ROOT / "benchmarks" / "results"
BLOCK = re.compile(r"(<!-- (table|chart) (\w+) (\w+)(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
MOST_COLUMNS = 6  # beyond these, a case's figures share a cell
Record = dict[str, Any]


def current(path: Path) -> list[Record]:
    records = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    measured = (each for each in records if any(Row(**row).cells() for row in each["rows"]))
    return list({(each["benchmark"], each["case"]): each for each in measured}.values())


def blocks(page: str) -> list[tuple[re.Match[str], list[Record], list[str]]]:
    """Each with its records and its units."""
    found = []
    for block in BLOCK.finditer(page):
        records = [each for each in current(RESULTS / f"{block[3]}.jsonl") if each["benchmark"] == block[4]]
        present = dict.fromkeys(unit for each in records for unit in units_of(each))
        units = [unit for unit in block[5].split(" | ")[1:] or present if unit in present]
        found.append((block, [each for each in records if set(units) & set(units_of(each))], units))
    return found


def units_of(record: Record) -> list[str]:
    return [unit for row in record["rows"] for unit in Row(**row).cells()]


def table(records: list[Record], units: list[str]) -> str:
    cases = {each["case"]: {row["name"]: Row(**row) for row in each["rows"]} for each in records}
    is_split = len(cases) * len(units) <= MOST_COLUMNS
    groups = [[unit] for unit in units] if is_split else [units]
    present = {case: {unit for row in rows.values() for unit in row.cells()} for case, rows in cases.items()}
    columns = [(case, group) for case in cases for group in groups if present[case] & set(group)]
    headings = [": ".join(filter(None, [case * (len(cases) > 1), group[0] * is_split])) for case, group in columns]
    lines = [["" if is_split else " / ".join(units), *headings], ["---", *["---:"] * len(columns)]]
    for name in dict.fromkeys(name for rows in cases.values() for name in rows):
        lines.append([name])
        for case, group in columns:
            row = cases[case].get(name, Row())
            values = " / ".join(row.cells().get(unit, "-") for unit in group).rstrip("-/ ")
            lines[-1].append("; ".join(filter(None, [values, row.note.replace("|", "/") * (group[0] == units[0])])))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def caption(records: list[Record]) -> str:
    sentences = [f"{records[0]['title']}."] if len(records) == 1 else []
    for each in records:
        sentences += [f"{', '.join(filter(None, [each['machine'], each['peers']]))}.", each["note"]]
    return f"<sub>{' '.join(filter(None, dict.fromkeys(sentences)))}</sub>\n"


def chart_path(block: re.Match[str]) -> str:
    return f"figures/{block[3]}_{block[4]}.svg"


def rendered(page: str) -> str:
    for block, records, units in blocks(page):
        image = f"![{records[0]['title']}]({chart_path(block)})\n\n" if records and block[2] == "chart" else ""
        body = f"{image}{table(records, units)}\n{caption(records)}" if records else "No run is on record.\n"
        page = page.replace(block[0], f"{block[1]}{body}{block[6]}")
    return page


def bars(record: Record, units: list[str]) -> dict[str, dict[str, str]]:
    """For each of the first two units, each row's figure."""
    rows = {row["name"]: cells for row in record["rows"] if units[0] in (cells := Row(**row).cells())}
    return {unit: {name: cells.get(unit, "") for name, cells in rows.items()} for unit in units[:2]}


def draw(record: Record, units: list[str], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = bars(record, units)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((7.5, 0.6 + 0.25 * len(panels[units[0]])), layout="constrained")
        for axes, (unit, texts) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
            lengths = [float(text.replace(",", "") or 0) for text in texts.values()]
            colours = ["#c8642a" if name.startswith("tinsmith") else "#8a949e" for name in texts]
            axes.bar_label(axes.barh(list(texts), lengths, color=colours), list(texts.values()), padding=3)
            axes.set(xticks=[], xlim=(0, 1.25 * max(lengths)), ylim=(len(texts) - 0.5, -0.5), frame_on=False)
            axes.set_title(f"{unit} ({'more' if unit == 'tokens/s' else 'less'} is better)", loc="left", size=9)
            axes.tick_params(left=False)
        figure.suptitle(", ".join(filter(None, [record["case"], record["machine"]])), size=9, color="#57606a")
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    for path in RESULTS.glob("*.jsonl"):
        path.write_text("".join(f"{json.dumps(each)}\n" for each in current(path)))
    PAGE.write_text(rendered(PAGE.read_text()))
    for block, records, units in blocks(PAGE.read_text()):
        if records and block[2] == "chart":
            draw(records[0], units, PAGE.parent / chart_path(block))


if __name__ == "__main__":
    main()
