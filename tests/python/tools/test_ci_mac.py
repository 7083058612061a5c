"""What .ci/mac does only on a Mac, with stand-ins for its programs. `.ci/run` runs the rest on the emulator."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / ".ci" / "mac"
PROGRAMS = {
    "uname": "echo Darwin",
    "sw_vers": "echo 15.6",
    "python": '[ "$1" != tools/dump_kernels.py ] || { mkdir "$3" && touch "$3/a.metal" "$3/b.metal"; }',
    "xcrun": "true",
    "xcodebuild": "true",
    "tinsmith": 'echo "on $TINSMITH_BACKEND" >> calls',
    "make": "true",
}


@pytest.fixture
def mac(tmp_path):
    """Gives the status, and a line for each call of a program."""

    def run(*steps, **programs):
        for folder in (".ci", ".venv/bin"):
            (tmp_path / folder).mkdir(parents=True)
        for name, text in (PROGRAMS | programs).items():
            path = tmp_path / ".venv" / "bin" / name
            path.write_text(f'#!/bin/sh\necho "{name} $*" >> calls\n{text}\n')
            path.chmod(0o755)
        script = shutil.copy(SCRIPT, tmp_path / ".ci")
        status = subprocess.run([script, *steps], env={"PATH": os.environ["PATH"]}, capture_output=True).returncode
        return status, (tmp_path / "calls").read_text().splitlines()

    return run


def compiled(calls):
    return sorted((words[4], words[6]) for words in map(str.split, calls) if "-fno-fast-math" in words)


@pytest.mark.parametrize(("macos", "languages"), [("15.6", ["3.1", "3.2"]), ("26.2.1", ["4.0"])])
def test_every_step_runs(mac, macos, languages):
    status, calls = mac(sw_vers=f"echo {macos}")
    assert status == 0
    assert compiled(calls) == [
        (f"-std=metal{each}", f"build/metal/{name}.metal") for each in languages for name in "ab"
    ]
    assert {"tinsmith doctor --report build/mac/report.json", "on auto", "make test-cpp"} <= set(calls)
    assert calls[-1].startswith("python -m pytest")


def test_a_refused_shader_fails_the_step_once_all_were_tried(mac):
    status, calls = mac("shaders", xcrun='[ "$4 $6" != "-std=metal3.1 build/metal/a.metal" ]')
    assert (status, len(compiled(calls))) == (1, 4)


def test_a_missing_compiler_is_fetched(mac):
    assert mac("shaders", xcrun="[ -e fetched ]", xcodebuild="touch fetched")[0] == 0


@pytest.mark.parametrize(
    ("step", "programs"),
    [
        ("doctor", {"tinsmith": "false"}),
        ("tests", {"python": '[ "$1" != -c ]'}),  # there is no MPS
        ("tests", {"make": "false"}),
        ("tests", {"python": '[ "$1" != -m ]'}),
    ],
)
def test_each_failure_blocks(mac, step, programs):
    assert mac(step, **programs)[0] == 1
