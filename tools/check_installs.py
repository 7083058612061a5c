"""Installs the last commit as strangers would, in clean environments, and uses it in each.

    python tools/check_installs.py /tmp/installs

It needs git, uv, a compiler and a package index, but no model hub. The folder must be new, and outside the checkout;
it keeps the environments. With ccache on the PATH, the three builds cost little more than one.
"""

import argparse
import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
LIBRARIES = {f"tinsmith/libtinsmith_torch{SUFFIX}"}
MOST_IMPORT_SECONDS = 0.3
MOST_HELP_SECONDS = 0.5
TINY_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
TASK = {
    "task": "metals",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "metals.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}

TIME_THE_IMPORT = """
import time, torch
start = time.process_time()
import tinsmith
print(time.process_time() - start)
"""
WRITE_PARQUET = "import pyarrow as a, pyarrow.parquet as p; p.write_table(a.table({'text': ['tin']}), 'rows.parquet')"
WRITE_PIPELINE = "import runpy, sys; runpy.run_path(sys.argv[1])['pipeline']('flux').save_pretrained('pipeline')"
# For each extra, a command that needs it. Where its input needs the extra too, an empty file stands in at first.
EXTRAS = {
    "data": "data rows.parquet",
    "diffusion": "finetune --model pipeline --data photos --method lokr --quantize int8 --steps 1 --sample-steps 1",
    "eval": "eval --model adapter --tasks metals.yaml --no-base",
    "gguf": "export adapter --out model.gguf",
    "tensorboard": "finetune --model full --steps 1 --tensorboard",
}


def require(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(f"check_installs: {problem}")


def run(*words: str | Path, folder: Path, status: int = 0) -> str:
    """Its stdout, or its stderr if it is meant to fail."""
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    line = shlex.join(map(str, words))
    require(result.returncode == status, f"{line} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stderr if status else result.stdout


def cpu_seconds(action: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    action()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


class Environment:
    """A virtual environment, and a folder in which its user works."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.programs = folder, folder / "venv" / "bin"
        folder.mkdir()
        run("uv", "venv", "--python", sys.executable, "venv", folder=folder)

    def install(self, *words: str | Path) -> None:
        run("uv", "pip", "install", "--python", self.programs / "python", *words, folder=self.folder)

    def python(self, code: str, *arguments: str | Path) -> str:
        return run(self.programs / "python", "-c", code, *arguments, folder=self.folder).strip()

    def tinsmith(self, line: str, status: int = 0) -> str:
        return run(self.programs / "tinsmith", *line.split(), folder=self.folder, status=status)

    def version(self, package: str) -> str:
        return self.python(f"from importlib.metadata import version; print(version({package!r}))")

    def check_finetune(self) -> None:
        """On the sample that the package brings, through Tinsmith's own kernels."""
        (self.folder / "tiny.json").write_text(json.dumps(TINY_LLAMA))
        self.tinsmith("finetune --from-scratch --model tiny.json --steps 20 --lr 3e-3 --out full")
        records = (self.folder / "full" / "metrics.jsonl").read_text().splitlines()
        first, *_, last = (json.loads(record)["loss"] for record in records)
        require(last < first - 1, f"{self.folder.name}: the loss went from {first} to {last}")
        require((self.folder / "full" / "loss.png").is_file(), f"{self.folder.name}: the run drew no loss.png")
        versions = ", ".join(f"{name} {self.version(name)}" for name in ("torch", "transformers", "peft"))
        print(f"{self.folder.name}: with {versions}, the loss fell from {first:.2f} to {last:.2f}")

    def check_other_commands(self) -> None:
        self.tinsmith("finetune --model full --method lora --quantize nf4 --state-bits 4 --steps 2 --out adapter")
        self.tinsmith("export adapter --out merged")
        self.tinsmith("generate --model merged --prompt Hello --max-new-tokens 4")
        self.tinsmith("doctor")
        print(f"{self.folder.name}: an adapter, export, generate and doctor work")


def check_contents(checkout: Path, wheel: Path, sdist: Path) -> None:
    tracked = set(run("git", "ls-files", folder=checkout).splitlines())
    with tarfile.open(sdist) as archive:
        names = {each.name.partition("/")[2] for each in archive if not each.isdir()}
    require(names == tracked | {"PKG-INFO"}, f"the sdist and the commit differ in {sorted(names ^ tracked)}")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    package = {name for name in names if ".dist-info/" not in name}
    wanted = {name.removeprefix("src/") for name in tracked if name.startswith("src/")} | LIBRARIES
    require(package == wanted, f"the wheel and the package differ in {sorted(package ^ wanted)}")
    require(any(name.endswith(".dist-info/licenses/LICENSE") for name in names), "the wheel has no licence")
    print(
        *(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB, with the right files" for path in (wheel, sdist)), sep="\n"
    )


def check_start(environment: Environment) -> None:
    require(environment.tinsmith("--version").split()[-1] == environment.version("tinsmith"), "the versions differ")
    added = min(float(environment.python(TIME_THE_IMPORT)) for _ in range(2))
    require(added < MOST_IMPORT_SECONDS, f"import tinsmith adds {added:.2f} s to torch's import")
    commands = environment.python("from tinsmith.cli import COMMANDS; print(*COMMANDS)").split()
    seconds = {
        line: min(cpu_seconds(lambda line=line: environment.tinsmith(line)) for _ in range(3))
        for line in ("--help", *(f"{name} --help" for name in commands))
    }
    slowest = max(seconds, key=seconds.__getitem__)
    require(seconds[slowest] < MOST_HELP_SECONDS, f"tinsmith {slowest} takes {seconds[slowest]:.2f} s")
    print(
        f"in CPU seconds, import tinsmith adds {added:.4f} to torch's import; --help takes {seconds['--help']:.2f}, "
        f"and {slowest}, the slowest, {seconds[slowest]:.2f}"
    )


def check_extras(environment: Environment, checkout: Path, wheel: Path) -> None:
    folder = environment.folder
    (folder / "metals.yaml").write_text(json.dumps(TASK))
    (folder / "metals.jsonl").write_text(
        '{"question": "Bronze is copper and", "choices": ["zinc", "tin"], "answer": 1}'
    )
    for name, text in {"rows.parquet": "", "pipeline/model_index.json": "", "photos/plot.txt": "a plot"}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(folder / "full" / "loss.png", folder / "photos" / "plot.png")
    for extra, line in EXTRAS.items():
        said = environment.tinsmith(line, status=2)
        require(f"pip install 'tinsmith[{extra}]'" in said, f"without its extra, tinsmith {line} said:\n{said}")
    inputs = {"data": [WRITE_PARQUET], "diffusion": [WRITE_PIPELINE, checkout / "tests/python/support/pipelines.py"]}
    for extra, line in EXTRAS.items():
        environment.install("--exact", f"{wheel}[{extra}]")  # which removes the extra before it
        if extra in inputs:
            environment.python(*inputs[extra])
        environment.tinsmith(line)
        print(f"[{extra}] is named where it is missing, and suffices")


def isolate(folder: Path) -> None:
    """Nothing of the caller's may stand in for what an install lacks."""
    for name in [name for name in os.environ if name.startswith(("PYTHON", "TINSMITH_", "VIRTUAL_ENV"))]:
        del os.environ[name]
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder / "hub"), TINSMITH_CACHE_DIR=str(folder / "cache"))
    os.environ.update(TINSMITH_BACKEND="native")
    if shutil.which("ccache"):
        # With these, each copy of the source gives ccache the same relative paths.
        os.environ.update(CMAKE_CXX_COMPILER_LAUNCHER="ccache", SKBUILD_BUILD_DIR="build/dev")
        builds = os.path.commonpath([folder, os.environ.setdefault("UV_CACHE_DIR", str(folder / "uv"))])
        os.environ.update(CCACHE_BASEDIR=builds, CCACHE_NOHASHDIR="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    require(shutil.which("uv"), "uv is not on the PATH; install it with: pip install uv")
    require(not folder.exists() and not folder.is_relative_to(ROOT), "name a new folder outside the checkout")
    folder.mkdir(parents=True)
    isolate(folder)
    sys.stdout.reconfigure(line_buffering=True)

    checkout = folder / "checkout"
    run("git", "clone", "--quiet", ROOT, checkout, folder=folder)
    declared = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    require(declared.keys() - {"test", "checks"} == EXTRAS.keys(), "EXTRAS differs from pyproject.toml")
    run("uv", "build", "--python", sys.executable, "--sdist", "--wheel", "--out-dir", "dist", checkout, folder=folder)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    check_contents(checkout, wheel, sdist)

    newest = Environment(folder / "wheel")
    newest.install(wheel)
    newest.check_finetune()
    newest.check_other_commands()
    check_start(newest)

    oldest = Environment(folder / "wheel-with-the-oldest")
    oldest.install("--resolution", "lowest-direct", "--only-binary", ":all:", "-r", checkout / "pyproject.toml", wheel)
    oldest.check_finetune()
    oldest.check_other_commands()

    for name, source in (("sdist", sdist), ("git", f"git+{checkout.as_uri()}")):
        environment = Environment(folder / name)
        environment.install(source)
        environment.check_finetune()

    check_extras(newest, checkout, wheel)
    print("all passed")


if __name__ == "__main__":
    main()
