"""tools/setup.sh names what a machine lacks, before it installs anything; it and pip choose a torch that works."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from pip._vendor.packaging.requirements import Requirement as PipsRequirement

SETUP = Path(__file__).parents[2] / "tools" / "setup.sh"
LINUX = {"uname": "echo Linux", "c++": "exit 0", "python3": "exit 0"}
MAC = LINUX | {"uname": '[ "$1" = -s ] && echo Darwin || echo arm64', "sw_vers": "echo 15.1"}
NO_TORCH = "mkdir -p .venv/bin; echo '[ \"$3\" != install ]' > .venv/bin/python; chmod +x .venv/bin/python"
ECHOING_PIP = "mkdir -p .venv/bin; echo 'echo \"$@\"' > .venv/bin/python; chmod +x .venv/bin/python"
TORCHES = ["2.11.0", "2.14.1", "2.15.0", "2.16.0", "2.17.0"]


@pytest.mark.parametrize(
    ("programs", "message"),
    [
        (LINUX | {"c++": "exit 1"}, "a C++20 compiler is needed"),
        (MAC | {"c++": "exit 1"}, "xcode-select --install"),
        (LINUX | {"python3": '[ "$1" = --version ] && echo Python 3.9.6'}, "(found: Python 3.9.6)"),
        (MAC | {"sw_vers": "echo 13.6"}, "macOS 14 or later"),
        (MAC | {"uname": '[ "$1" = -s ] && echo Darwin || echo x86_64'}, "Apple silicon"),
        (LINUX | {"python3": '[ "$1" = -c ]'}, "cannot make a virtual environment"),
        (MAC | {"python3": NO_TORCH}, "torch>=2.14,<2.17 could not be installed"),
    ],
)
def test_what_is_missing_is_named(tmp_path, programs, message):
    result = set_up(tmp_path, programs)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("programs", "platform", "release", "expected"),
    [
        (MAC | {"sw_vers": "echo 14.0"}, "darwin", "23.0.0", ["2.14.1"]),
        (MAC | {"sw_vers": "echo 14.7.6"}, "darwin", "23.6.0", ["2.14.1"]),
        (MAC, "darwin", "24.1.0", TORCHES[1:-1]),
        (MAC | {"sw_vers": "echo 26.2"}, "darwin", "25.2.0", TORCHES[1:-1]),
        (LINUX, "linux", "6.8.0-1023-aws", TORCHES[:-1]),
        (LINUX, "linux", "5.15.123.1-microsoft-standard-WSL2", TORCHES[:-1]),
        (LINUX, "linux", "6.1.85+", TORCHES[:-1]),
    ],
)
def test_make_and_pip_choose_a_torch_that_works(tmp_path, programs, platform, release, expected):
    def allowed(lines, parse):
        system = {"sys_platform": platform, "platform_release": release}
        torches = [each for each in map(parse, lines) if each.name == "torch"]
        active = [each for each in torches if each.marker is None or each.marker.evaluate(system)]
        return [version for version in TORCHES if all(version in each.specifier for each in active)]

    asked = set_up(tmp_path, programs | {"python3": ECHOING_PIP}).stdout.split()
    assert allowed([each for each in asked if each.startswith("torch")], Requirement) == expected
    project = tomllib.loads((SETUP.parents[1] / "pyproject.toml").read_text())
    for parse in (Requirement, PipsRequirement):
        assert allowed(project["project"]["dependencies"], parse) == expected
        assert [each for each in allowed(project["build-system"]["requires"], parse) if each != TORCHES[-1]] == expected


def set_up(tmp_path, programs):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    for name in ("mkdir", "chmod"):
        (folder / name).symlink_to(shutil.which(name))
    return subprocess.run([SETUP], cwd=tmp_path, env={"PATH": os.fspath(folder)}, capture_output=True, text=True)
