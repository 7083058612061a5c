"""An unset shell variable gives an empty argument, which must never stand for the working folder."""

import shlex

import pytest

from tinsmith.cli import main


@pytest.mark.parametrize(
    "command",
    [
        "data ''",
        "data a.txt --model ''",
        "demo --out ''",
        "eval --model m --data ''",
        "eval --model '' --data a.txt",
        "eval --model m --data a.txt --base ' '",
        "export '' --out merged",
        "export . --out ''",
        "finetune --out ''",
        "generate --model '' --prompt tin",
        "generate --model m --prompt-file ''",
        "plan --data ''",
    ],
)
def test_an_empty_name_is_refused(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("tin")
    (tmp_path / "config.json").write_text("{}")
    try:
        status = main(shlex.split(command))
    except SystemExit as refusal:
        status = refusal.code
    stdout, stderr = capsys.readouterr()
    assert (status, stdout) == (2, "")
    assert " is empty; " in stderr
