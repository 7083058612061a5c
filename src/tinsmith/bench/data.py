"""Peak memory and time of `tinsmith data` on large files, which are made by repeating a text."""

import gzip
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from tinsmith.bench.request import Request, check
from tinsmith.bench.tables import Row, Table
from tinsmith.integrations.causal_lm import open_model

_BYTES = 10**9
_RECORD_CHARACTERS = 2000
# On Linux a child's peak starts at its parent's size, so a small process stands in between.
_METER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
_Case = tuple[str, int, str, str, str]  # a file's name and size, its start, what it repeats, and its end


def run(request: Request) -> Iterator[Table]:
    text = request.text()
    open_model(request.demo.model)
    starts = range(0, len(text), _RECORD_CHARACTERS)
    records = "".join(json.dumps({"text": text[start : start + _RECORD_CHARACTERS]}) + "," for start in starts)
    cases: dict[str, _Case] = {
        "read 1 GB of text with no line break": ("line.txt", _BYTES, "", text.replace("\n", " "), ""),
        "read a JSON array of 1 GB": ("array.json", _BYTES, "[", records, '{"text": "a"}]'),
        "read the same inside an object": ("object.json", _BYTES, '{"data": [', records, '{"text": "a"}]}'),
        "refuse a gzipped record of 1 GB": ("record.jsonl.gz", max(_BYTES, 2**25), '{"text": "', "a" * 10**6, '"}'),
        "tokenize 10 MB": ("tokenize.txt", _BYTES // 100, "", text, ""),
        "tokenize 10 MB again, from the cache": ("tokenize.txt", _BYTES // 100, "", text, ""),
        "tokenize 200 MB": ("tokenize.txt", _BYTES // 5, "", text, ""),
    }

    def measure(case: _Case) -> Row:
        name, size, start, repeated, end = case
        path, block, is_refused = folder / name, repeated.encode(), name.endswith(".gz")
        with gzip.open(path, "wb", 1) if is_refused else path.open("wb") as file:
            file.writelines([start.encode(), *[block] * -(-size // len(block)), end.encode()])
        model = ["--model", request.demo.model] if name == "tokenize.txt" else []
        command = [sys.executable, "-c", _METER, sys.executable, "-m", "tinsmith", "data", str(path), *model]
        started = time.perf_counter()
        output = subprocess.check_output(command, env=os.environ | {"TINSMITH_CACHE_DIR": str(folder)})
        seconds, (status, peak) = time.perf_counter() - started, map(int, output.split())
        path.unlink()
        check(status == (2 if is_refused else 0), f"it ended with status {status}")
        return Row(figures={"MiB": peak // (2**20 if sys.platform == "darwin" else 2**10), "s": round(seconds, 1)})

    with request.folder() as folder:
        yield Table(f"tinsmith data, with the tokenizer of {request.demo.model}", request.rows(measure, cases))
