"""Errors carry their cause, setting and remedy as data, and only the command spells flags."""

import ast
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinsmith
from tinsmith.cli import COMMANDS, command_parser
from tinsmith.cli.parsing import as_flag
from tinsmith.errors import Phrase, Setting, UsageError, renaming, spelling

PACKAGE = Path(tinsmith.__file__).parent
FLAGS = {flag for name in COMMANDS for flag in command_parser(name).flags}


def library_nodes():
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] not in ("cli", "bench"):
            yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def text_of(node):
    """An f-string's pieces are one text."""
    if isinstance(node, ast.JoinedStr):
        return " ".join(map(text_of, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def test_one_error_is_worded_for_python_and_for_the_command():
    error = UsageError("the rows are too long", Phrase("lower {seq_len} from {:,}, or give {method:lora}", 4096))
    assert (str(error.cause), error.setting) == ("the rows are too long", "seq_len")
    assert str(error) == "the rows are too long; lower `seq_len` from 4,096, or give `method='lora'`"
    with spelling(as_flag):
        assert str(error.remedy) == "lower --seq-len from 4,096, or give --method lora"
    assert pickle.loads(pickle.dumps(error)).setting == "seq_len"


@given(st.text(alphabet="{}-:!model ", min_size=1))
def test_a_users_text_is_never_taken_for_a_setting(text):
    with pytest.raises(UsageError) as raised, renaming(model="base"):
        raise UsageError(text, Phrase("give {model} another than {}", text))
    with spelling(as_flag):
        assert str(raised.value) == f"{text}; give --base another than {text}"


def test_a_wrapped_error_keeps_its_settings():
    inner = UsageError(Phrase("{} is unknown", Setting("encoding", "x")))
    assert UsageError(Phrase("a.csv: {}", inner)).setting == "encoding"


def test_the_library_spells_no_flag():
    nodes = list(library_nodes())
    pieces = {each for _, node in nodes if isinstance(node, ast.JoinedStr) for each in node.values}
    strings = ((name, node) for name, node in nodes if node not in pieces)
    texts = ((name, text) for name, node in strings if (text := text_of(node)))
    # Other programs have a --model too, and a command that runs one is quoted with its name.
    ours = ((name, text) for name, text in texts if not re.search(r"mlx_v?lm|llama-|ollama ", text))
    assert [(name, text) for name, text in ours if FLAGS & set(re.findall(r"--[a-z-]+", text))] == []


def test_no_template_is_an_f_string_and_each_names_real_settings():
    calls = [
        (name, node) for name, node in library_nodes() if getattr(getattr(node, "func", None), "id", "") == "Phrase"
    ]
    assert calls
    assert [(name, call.lineno) for name, call in calls if isinstance(call.args[0], ast.JoinedStr)] == []
    named = {each for _, call in calls for each in re.findall(r"(?<!{){(\w+)", ast.unparse(call.args[0]))}
    functions = (tinsmith.optim.AdamW, tinsmith.optim.SGD, tinsmith.optim.Adafactor, tinsmith.quantize)
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    assert {each for each in named - keywords if as_flag(Setting(each)) not in FLAGS} == set()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_to_a_full_disk_is_an_error_and_no_traceback(tmp_path):
    (tmp_path / "a.txt").write_text("tin\n")
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "tinsmith", "data", tmp_path / "a.txt"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left" in done.stderr
