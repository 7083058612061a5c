"""Run clang-tidy on all of the project's C++, tests and examples too, with the flags of a configured build."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KEPT_FLAGS = ("-D", "-I", "-std", "-m")
# From 22 on it skips the system's headers, and takes half the time.
TIDY = shutil.which("clang-tidy-22") or "clang-tidy-19"


def flags_of(command: str) -> tuple[str, ...]:
    """Only what changes the meaning of the source: clang knows neither GCC's warnings nor its precompiled headers."""
    words = shlex.split(command)
    system = [f"-isystem{words[index + 1]}" for index, word in enumerate(words) if word == "-isystem"]
    return (*(word for word in words if word.startswith(KEPT_FLAGS)), *system)


def jobs(build: Path) -> list[tuple[Path, tuple[str, ...]]]:
    """A file under cpu/kernels/ appears once for each instruction set."""
    listed = subprocess.run(["git", "ls-files", "*.cpp"], cwd=ROOT, check=True, capture_output=True, text=True)
    sources = {ROOT / name for name in listed.stdout.splitlines()}
    entries = json.loads((build / "compile_commands.json").read_text())
    built = [(Path(entry["file"]).resolve(), flags_of(entry["command"])) for entry in entries]
    examples = sources - {path for path, _ in built}
    return [job for job in built if job[0] in sources] + [
        (path, ("-std=c++20", f"-I{ROOT}/include")) for path in examples
    ]


def is_clean(path: Path, flags: tuple[str, ...]) -> bool:
    # The path analyser takes minutes to walk through GoogleTest's macros, and finds nothing there.
    checks = ["--checks=-clang-analyzer-*"] if "tests" in path.relative_to(ROOT).parts else []
    result = subprocess.run([TIDY, "--quiet", *checks, path, "--", *flags], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("only", nargs="?", default="", help="check only the files whose path holds this text")
    arguments = parser.parse_args()
    chosen = [job for job in jobs(arguments.build) if arguments.only in str(job[0])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda job: is_clean(*job), chosen))
    print(f"clang-tidy: {clean} of {len(chosen)} compilations are clean")
    return 0 if clean == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
