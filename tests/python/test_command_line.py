"""The first seconds with the package: importing it, asking for help, and mistyping."""

import subprocess
import sys

import pytest

import tinsmith
from tinsmith.cli import COMMANDS, main, parse

ASK_FOR_HELP = """
import contextlib, sys
before = set(sys.modules)
import tinsmith
print(*sorted(name for name in set(sys.modules) - before if name.startswith("tinsmith")), file=sys.stderr)
assert issubclass(tinsmith.errors.UsageError, ValueError)
from tinsmith.cli import COMMANDS, main
for words in [], *([name] for name in COMMANDS):
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names, file=sys.stderr)
"""


def test_importing_and_asking_for_help_load_no_other_package():
    result = subprocess.run([sys.executable, "-c", ASK_FOR_HELP], capture_output=True, text=True, check=True)
    assert result.stderr.splitlines() == ["tinsmith", "tinsmith"]
    assert [name for name in COMMANDS if f"usage: tinsmith {name} " not in result.stdout] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fine-tune", "no command 'fine-tune'; did you mean finetune?"),
        ("train", "no command 'train'; choose from finetune, plan,"),
        ("--model x finetune", "a command comes before --model"),
        ("finetune --batch_size 2", "no option --batch_size; did you mean --batch-size?"),
        ("finetune --learning-rate=1e-4", "no option --learning-rate; did you mean --lr?"),
        ("finetune --output-dir x", "did you mean --out?"),
        ("finetune --quant nf4", "did you mean --quantize?"),
        ("finetune --lora-r 8", "did you mean --rank?"),
        ("finetune --lora", "did you mean --method?"),
        ("finetune --qlora", "did you mean --method or --quantize?"),
        ("finetune --save_steps 5", "did you mean --save-every?"),
        ("finetune --zzz", "no option --zzz (see `tinsmith finetune --help`)"),
        ("finetune -steps 3", "no option -steps; did you mean --steps?"),
        ("finetune \N{EM DASH}steps 3", "did you mean --steps?"),
        ("generate --model x --prompt hello there", "no option takes 'there'"),
        ("finetune --method qlora", "invalid choice"),
        ("generate --modle x", "did you mean --model?"),
        ("generate", "required: --model"),
        ("export --model run --out x", "write `tinsmith export RUN_DIR`"),
    ],
)
def test_a_slip_gets_one_line(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    stdout, stderr = capsys.readouterr()
    (said,) = stderr.splitlines()
    assert (stdout, said.startswith("tinsmith: error: ")) == ("", True)
    assert message in said


def test_values_that_look_like_flags_are_kept():
    arguments = parse(["generate", "--model", "m", "--prompt", "--force does what?", "--stop=--end"])
    assert (arguments.prompt, arguments.stop) == (["--force does what?"], ["--end"])


def test_with_no_command_it_lists_them(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    stderr = capsys.readouterr().err
    assert [name for name in COMMANDS if f"\n    {name} " not in stderr] == []


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tinsmith {tinsmith.__version__}\n"


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_bring_no_traceback(tmp_path, redirection):
    (data := tmp_path / "notes.txt").write_text("Tin is soft.")
    line = f'"$0" -m tinsmith data "$1" {redirection}'
    result = subprocess.run(["sh", "-c", line, sys.executable, data], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)
