"""Runs each page's fenced blocks in order, in a folder of the page's own."""

import argparse
import io
import itertools
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest
import torch.distributed.run

from tinsmith import cli
from tinsmith.diffusion.pipeline import is_pipeline
from tinsmith.ops.attention import sdpa

from support.manual import ROOT, blocks, each_page
from support.manual_stand_ins import SMALL_MODEL, Given, provide_files

# A command is parsed as it is written, and then run with at most these amounts.
MOST = {"steps": 2, "count": 1, "max_new_tokens": 4, "sample_count": 1, "sample_steps": 1}
SLOW_DEFAULTS = ("steps", "sample_count", "sample_steps")  # of diffusion models
PAGES_THAT_START_FROM_A_RUN = ("eval", "export", "generate", "runs")


@pytest.fixture(autouse=True)
def _offline_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setattr("tinsmith.training.run.plot_loss", lambda *arguments: None)  # slower than a tiny run
    monkeypatch.setattr("tinsmith.doctor.self_tests.OPS", ())  # on a GPU, its self-tests take a minute
    monkeypatch.chdir(tmp_path)


def run_tinsmith(words):
    provide_files(" ".join([*words, SMALL_MODEL]))
    arguments = cli.parse(words[1:])
    has_images = is_pipeline(getattr(arguments, "model", None) or "")
    for name, most in MOST.items():
        if hasattr(arguments, name) and (getattr(arguments, name) or (has_images and name in SLOW_DEFAULTS)):
            setattr(arguments, name, min(getattr(arguments, name) or most, most))
    with mock.patch("sys.stdin", io.StringIO("Hello\n")):
        assert arguments.run(arguments) == 0


def parse_tinsmith(words):
    cli.parse(words[1:])


def parse_torchrun(words):
    launch = torch.distributed.run.get_args_parser().parse_args(words[1:])
    assert (launch.module, launch.training_script) == (True, "tinsmith")
    cli.parse(launch.training_script_args)


def parse_script(words):
    """Runs it until its own parser has accepted the arguments."""
    script, parse_args = ROOT / words[1], argparse.ArgumentParser.parse_args
    if ".parse_args(" not in script.read_text():  # nothing would stop it
        assert words[2:] == []
        return

    def parse_and_stop(*arguments):
        parse_args(*arguments)
        raise SystemExit("parsed")

    with (
        mock.patch.multiple(sys, argv=words[1:], path=[str(script.parent), *sys.path]),
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        pytest.raises(SystemExit, match="parsed"),
    ):
        runpy.run_path(str(script), run_name="__main__")


def check_extras(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"(?<=[\[,])\w+", " ".join(words))) <= extras.keys()


def check_targets(words):
    assert set(words[1:]) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M))


def check_steps(words):
    assert set(words[1:]) <= set(re.findall(r"^(\w+)\(\)", (ROOT / ".ci" / "run").read_text(), re.M))


def check_sources(words):
    sources = [after for before, after in itertools.pairwise(words) if before == "-S"]
    assert [name for name in sources if not (ROOT / name / "CMakeLists.txt").is_file()] == []


def check_tests(words):
    assert [word for word in words if word.startswith("tests/") and not (ROOT / word).exists()] == []


# The first that matches is used. Only the last runs its command, so each other says why it cannot.
COMMANDS = (
    (r"tinsmith bench", parse_tinsmith),  # takes minutes; the benchmarks have tests of their own
    (r"tinsmith doctor --report", parse_tinsmith),  # likewise
    (r"tinsmith eval .*arc_easy", parse_tinsmith),  # fetches its data
    (r"torchrun ", parse_torchrun),  # needs several processes or machines, as in training/test_processes.py
    (r"python (benchmarks|tools)/", parse_script),  # needs published models or the reader's files, or writes here
    (r"pip install ", check_extras),  # tools/check_installs.py runs it
    (r"make ", check_targets),  # is what runs these tests
    (r"\.ci/run ", check_steps),  # likewise
    (r".*python -m pytest ", check_tests),  # likewise
    (r"cmake |build/examples/", check_sources),  # tests/cpp/find_package.cmake builds and runs the same
    (r"tinsmith ", run_tinsmith),
)


def run_commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            words = words[: words.index(">")] if ">" in words else words
            run = next((run for pattern, run in COMMANDS if re.match(pattern, " ".join(words))), None)
            assert run, f"this test cannot run {line!r}; add it to COMMANDS"
            run(words)


def run_python(block, page):
    provide_files(block.text)
    given = Given()
    try:
        exec(compile("\n" * block.line + block.text, page, "exec"), given)
        for name in [name for name in given if name.startswith("test_")]:
            given[name]()
    finally:
        for handle in list(sdpa._active):
            handle.remove()


def check_shader(name):
    result = subprocess.run([sys.executable, ROOT / "tools" / "msl_lint.py", name], capture_output=True, text=True)
    if result.returncode == 2:
        pytest.skip(f"the MSL checker cannot run: {result.stderr}")
    assert result.returncode == 0, result.stdout


def run_block(block, page):
    if block.file_name:
        provide_files(block.text)
        Path(block.file_name).write_text(block.text)
    match block.language:
        case "sh":
            run_commands(block.text)
        case "console":
            run_commands("\n".join(re.findall(r"^\$ (.*)", block.text, re.M)))
        case "python":
            run_python(block, page)
        case "metal":
            check_shader(block.file_name)
        case "json" if not block.file_name:
            Path("record.json").write_text(block.text)
            run_commands("tinsmith data record.json")
        case "json" | "toml" | "yaml":
            assert any(block.file_name in other.text for other in blocks(page)), "no example reads this file"
        case "cmake" | "cpp":  # tests/cpp/find_package.cmake builds and runs these two
            assert (page.name, block.file_name) in (("cpp.md", "CMakeLists.txt"), ("cpp.md", "main.cpp"))
        case language:
            assert language == "text", "give the fence a language: `text` for output and formulas"


@each_page
def test_the_examples_run(page):
    if page.stem in PAGES_THAT_START_FROM_A_RUN:
        run_commands(f"tinsmith finetune --model {SMALL_MODEL} --data chat.jsonl --out runs/first")
    for block in blocks(page):
        try:
            run_block(block, page)
        except (Exception, SystemExit) as error:
            error.add_note(f"in the block at {page.name}:{block.line}")
            raise
