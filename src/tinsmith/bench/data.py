"""Peak memory and time of `tinsmith data` on large files, which are made by repeating a text."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tinsmith.bench.harness import Request, Row, Table, check
from tinsmith.models.opening import open_model

_BYTES = 10**9
_LONG, _PROMPT, _ANSWER, _TURN = 2000, 60, 140, 300  # characters
_MOST_EXCHANGES = 4
# On Linux a child's peak starts at its parent's size, so a small process starts the command.
_METER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@dataclass(frozen=True)
class _Case:
    name: str
    size: int
    repeated: str
    start: str = ""
    end: str = ""
    tokenizes: bool = False


def run(request: Request) -> Iterator[Table]:
    text, tokenizer = request.text(), open_model(request.demo.model).tokenizer
    chats = list(_chats(text))

    def measure(case: _Case) -> Row:
        path, is_gzipped = folder / case.name, case.name.endswith(".gz")
        repeats = -(-case.size // len(case.repeated.encode()))
        with gzip.open(path, "wb", 1) if is_gzipped else path.open("wb") as file:
            file.writelines([case.start.encode(), *[case.repeated.encode()] * repeats, case.end.encode()])
        model = ["--model", request.demo.model] * case.tokenizes
        command = [sys.executable, "-c", _METER, sys.executable, "-m", "tinsmith", "data", str(path), *model]
        started = time.perf_counter()
        output = subprocess.check_output(command, env=os.environ | {"TINSMITH_CACHE_DIR": str(folder)})
        seconds, (status, peak) = time.perf_counter() - started, map(int, output.split())
        path.unlink()
        check(status == (2 if is_gzipped else 0), f"it ended with status {status}")
        figures = {"MiB": peak // (2**20 if sys.platform == "darwin" else 2**10), "s": round(seconds, 1)}
        if case.tokenizes and case.name == "chats.jsonl" and tokenizer.chat_template:
            figures["s of the tokenizer alone"] = round(_tokenizer_seconds(tokenizer, chats, repeats), 1)
        return Row(figures=figures)

    with request.folder() as folder:
        rows = request.rows(measure, _cases(text, chats))
        yield Table(f"tinsmith data, with the tokenizer of {request.demo.model}", rows)


def _cases(text: str, chats: list[list[dict[str, str]]]) -> dict[str, _Case]:
    texts = list(_cut(text, _LONG))
    pairs = [(each[:_PROMPT], each[_PROMPT:]) for each in _cut(text, _PROMPT + _ANSWER)]
    records = "".join(json.dumps({"text": each}) + "," for each in texts)
    short = "".join(json.dumps({"prompt": prompt, "completion": answer}, indent=1) + ",\n" for prompt, answer in pairs)
    chatting = _Case("chats.jsonl", _BYTES // 5, "".join(json.dumps({"messages": each}) + "\n" for each in chats))
    tokenizing, last = _Case("tokenize.txt", _BYTES // 50, text, tokenizes=True), '{"text": "a"}]'
    huge = _Case("record.jsonl.gz", max(_BYTES, 2**25), "a" * 10**6, '{"text": "', '"}')
    return {
        "read 1 GB of text with no line break": _Case("line.txt", _BYTES, text.replace("\n", " ")),
        "read a JSON array of 1 GB": _Case("array.json", _BYTES, records, "[", last),
        "read the same inside an object": _Case("object.json", _BYTES, records, '{"data": [', last + "}"),
        "read the same as CSV": _Case("texts.csv", _BYTES, _table((each, "a") for each in texts), "text,tag\n"),
        "read 200 MB of short pairs, as a JSON array": _Case("pairs.json", _BYTES // 5, short, "[", last),
        "read those pairs as CSV": _Case("pairs.csv", _BYTES // 5, _table(pairs), "prompt,completion\n"),
        "read 200 MB of chats": chatting,
        "refuse a gzipped record of 1 GB": huge,
        "tokenize 20 MB of text": tokenizing,
        "tokenize that again, from the cache": tokenizing,
        "tokenize 200 MB of text": replace(tokenizing, size=_BYTES // 5),
        "tokenize 20 MB of chats": replace(chatting, size=_BYTES // 50, tokenizes=True),
        "tokenize 200 MB of chats": replace(chatting, tokenizes=True),
    }


def _cut(text: str, characters: int) -> Iterator[str]:
    return (text[start : start + characters] for start in range(0, len(text), characters))


def _chats(text: str) -> Iterator[list[dict[str, str]]]:
    """Of one exchange, of two, and so on."""
    turns, count = [each for each in _cut(text, _TURN) if each.strip()], 0
    while len(turns) >= 2:
        count = count % _MOST_EXCHANGES + 1
        own, turns = turns[: 2 * count], turns[2 * count :]
        yield [{"role": ("user", "assistant")[place % 2], "content": each} for place, each in enumerate(own)]


def _table(rows: Iterable[tuple[str, str]]) -> str:
    csv.writer(table := io.StringIO()).writerows(rows)
    return table.getvalue()


def _tokenizer_seconds(tokenizer: Any, chats: list[list[dict[str, str]]], repeats: int) -> float:
    """Its fastest call, on every core, for conversations that are in the template already."""
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    started = time.perf_counter()
    for _ in range(repeats):
        for each in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            check(each.ids, "a conversation has no tokens")
    return time.perf_counter() - started
