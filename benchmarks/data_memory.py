"""Peak memory and time of `tinsmith data` on large files, which are made by repeating a text. All cases run at once."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RECORD_CHARACTERS = 2000


def write(path: Path, size: int, start: str, repeated: str, end: str) -> None:
    block = repeated.encode()
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        file.write(start.encode())
        for _ in range(-(-size // len(block))):
            file.write(block)
        file.write(end.encode())


def measure(label: str, path: Path, *options: str) -> None:
    command = [sys.executable, "-m", "tinsmith", "data", str(path), *options]
    environment = os.environ | {"TINSMITH_CACHE_DIR": str(path.parent)}
    started = time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    seconds, status = time.monotonic() - started, os.waitstatus_to_exitcode(status)
    print(f"{path.name}, {label}: {peak:.0f} MiB, {seconds:.1f} s, exit status {status}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file of about a megabyte")
    parser.add_argument("--model", required=True, help="whose tokenizer is used")
    parser.add_argument("--bytes", type=int, default=10**9)
    parser.add_argument("--tokenized-bytes", type=int, default=10**9)
    arguments = parser.parse_args()
    text, size = arguments.text.read_text(), arguments.bytes
    starts = range(0, len(text), RECORD_CHARACTERS)
    records = "".join(json.dumps({"text": text[start : start + RECORD_CHARACTERS]}) + "," for start in starts)
    cases = {
        "small.txt": (size // 100, "", text, ""),
        "large.txt": (arguments.tokenized_bytes, "", text, ""),
        "one_line.txt": (size, "", text.replace("\n", " "), ""),
        "array.json": (size, "[", records, '{"text": "a"}]'),
        "wrapped.json": (size, '{"data": [', records, '{"text": "a"}]}'),
        "one_record.jsonl.gz": (size, '{"text": "', "a" * 10**6, '"}'),
    }

    def run(name: str) -> None:
        path = Path(folder, name)
        write(path, *cases[name])
        for label in ("tokenized", "cached") if name in ("small.txt", "large.txt") else ():
            measure(label, path, "--model", arguments.model)
        measure("read", path)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(run, cases))


if __name__ == "__main__":
    main()
