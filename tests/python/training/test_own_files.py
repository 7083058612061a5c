"""No command removes or overwrites a file that it did not write."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tinsmith.bench.harness import Table
from tinsmith.cli import demo, main
from tinsmith.runs.folder import RunFolder

from support.runs import Killed, after_step, assert_refused, checkpoints, contents, metrics, plant, weights, write_chats

pytestmark = pytest.mark.usefixtures("no_dry_run")
FIXTURES = Path(__file__).with_name("fixtures")
IN_A_MODEL = ("README.md", ".git/HEAD", "model.gguf", "merged/config.json", "merged/model.safetensors")


def assert_there(planted):
    assert {path: path.read_bytes() for path in planted} == planted


def assert_final_is_the_last_checkpoint(run="run"):
    saved = load_file(checkpoints(run)[-1] / "rank-0-0000.safetensors")
    assert all(torch.equal(saved[f"weight/{name}"], weight) for name, weight in weights(run).items())


@pytest.fixture
def earlier_run():
    """A finished run of the version that kept no list of its files. Git keeps no times, so they are set here."""
    shutil.copytree(FIXTURES / "run_format_1", Path(), dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "run_without_a_list", "run")
    for path in contents("run"):
        os.utime(path, (0, 1e9 - 5 * (path.parent.name == "final")))


def test_resuming_leaves_whatever_the_user_added(finetune):
    finetune("--steps", 2, "--save-every", 1)
    shutil.copytree("run/final", "run/final.old")
    shutil.copytree("run/final", "run/final.partial")
    shutil.copytree(checkpoints()[0], "run/checkpoints/step-00000001.old")
    shutil.copytree(checkpoints()[0], "run/checkpoints/step-1")
    planted = {path: data for path, data in contents("run").items() if path.parent.suffix or "step-1" in path.parts}
    planted |= plant("run/final", *IN_A_MODEL) | plant("run/best", "README.md")
    planted |= plant("run", "notes.txt", ".lock", "summary.json.partial", "settings.toml.partial")
    planted |= plant("run/checkpoints", "step-00000001/notes.txt", "step-00000003/notes.txt", "step-00000900/model.pt")
    Path("run/final/empty").mkdir()
    Path("run/final/link").symlink_to("../notes.txt")
    with after_step(4, lambda: planted.update(plant("run/final", "added meanwhile.txt"))):
        status, _, stderr = finetune("--resume", "--steps", 5)
    assert (status, "damaged" in stderr, list(Path("run").rglob("*.kept"))) == (0, False, [])
    assert_there(planted)
    assert Path("run/final/empty").is_dir()
    assert Path("run/final/link").is_symlink()
    assert [path.name for path in Path("run/checkpoints/step-00000001").iterdir()] == ["notes.txt"]
    assert not Path("run/checkpoints/step-00000002").exists()


def test_a_file_that_the_user_changed_is_kept_beside_the_new_one(finetune):
    finetune("--steps", 1)
    older = plant("run", "loss.png.kept")
    changed = plant("run", "loss.png", "summary.json", "final/chat_template.jinja", "final/model.safetensors")
    settings = Path("run/settings.toml")
    settings.write_text("# my remark\n" + settings.read_text())
    changed[settings] = settings.read_bytes()
    status, _, stderr = finetune("--resume", "--steps", 2)
    assert status == 0
    for path, data in changed.items():
        kept = path.with_name(path.name + (".kept-2" if path.name == "loss.png" else ".kept"))
        assert (kept.read_bytes(), f"kept as {kept}" in stderr) == (data, True)
    assert_there(older)
    assert_final_is_the_last_checkpoint()


def test_changed_weights_do_not_shadow_those_that_have_other_names():
    folder = RunFolder(Path())
    folder.write_folder(folder.final, lambda partial: plant(partial, "model.safetensors", "config.json"))
    Path("final/model.safetensors").write_text("changed")
    folder.write_folder(folder.final, lambda partial: plant(partial, "model-1-of-1.safetensors"))
    assert {path.name for path in folder.final.iterdir()} == {"model-1-of-1.safetensors", "model.safetensors.kept"}


def test_the_base_of_a_run_from_scratch_is_treated_alike(finetune):
    finetune("--from-scratch", "--method", "lora", "--steps", 1)
    planted = plant("run/base", "README.md", "config.json")
    assert finetune("--resume", "--steps", 2)[0] == 0
    assert Path("run/base/config.json.kept").read_bytes() == planted.pop(Path("run/base/config.json"))
    assert_there(planted)


@pytest.mark.usefixtures("earlier_run")
def test_in_a_run_without_its_list_of_files_only_its_own_files_are_replaced(command):
    planted = plant("run/final", *IN_A_MODEL)
    os.utime("run/final/README.md", (0, 1e9 - 5))
    (edited,) = plant("run/final", "generation_config.json").values()
    assert command("--resume", "--out", "run", "--steps", 9)[0] == 0
    assert_there(planted)
    assert {path.name: path.read_bytes() for path in Path("run").rglob("*.kept")} == {
        "generation_config.json.kept": edited
    }
    assert json.loads(Path("run/summary.json").read_text())["steps"] == len(metrics()) == 9
    assert_final_is_the_last_checkpoint()


@pytest.mark.usefixtures("earlier_run")
def test_without_its_list_of_files_or_the_files_times_the_old_weights_are_kept(command):
    os.utime("run/final/model.safetensors")
    old = Path("run/final/model.safetensors").read_bytes()
    assert command("--resume", "--out", "run", "--steps", 9)[0] == 0
    assert Path("run/final/model.safetensors.kept").read_bytes() == old
    assert_final_is_the_last_checkpoint()


@pytest.mark.parametrize("moment", range(6))
def test_a_kill_while_a_model_is_replaced_loses_nothing(monkeypatch, moment):
    folder = RunFolder(Path())
    folder.write_folder(folder.final, lambda partial: (partial / "weights").write_text("old"))
    planted = plant("final", *IN_A_MODEL)
    rename, left = Path.rename, iter(range(moment))

    def rename_or_die(path, target):
        if next(left, None) is None:
            raise Killed
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_or_die)
        with pytest.raises(Killed):
            folder.write_folder(folder.final, lambda partial: (partial / "weights").write_text("new"))
    folder.recover()
    assert contents("final") == planted | {Path("final/weights"): b"old" if moment < 2 else b"new"}
    assert {path.name for path in Path().iterdir()} == {"final", ".written"}


@pytest.mark.parametrize(
    "names",
    [
        ("checkpoints/last.ckpt", "loss.png", "summary.json"),
        ("checkpoints/step-00000100/checkpoint.json",),
        ("metrics.jsonl", "settings.toml", "final/model.safetensors"),
    ],
)
def test_another_programs_folder_is_not_taken_for_a_run(finetune, names):
    planted = plant("run", *names)
    assert_refused(finetune("--resume"), "run is not a run's folder")
    assert_refused(finetune(), "so change --out")
    assert contents("run") == planted


def test_a_checkpoint_alone_resumes_but_not_among_anothers_reports(finetune):
    finetune("--steps", 1, "--out", "first")
    shutil.copytree("first/checkpoints", "run/checkpoints")
    plant("run", "loss.png")
    assert_refused(finetune("--resume", "--steps", 2), "run is not a run's folder")
    Path("run/loss.png").unlink()
    assert "resuming after step 1" in finetune("--resume", "--steps", 2)[2]


def test_a_run_that_fails_at_its_start_takes_only_its_own_files_along(finetune, monkeypatch):
    planted = {}

    def add_files_and_fail(*arguments, **options):
        planted.update(plant("run", "samples/mine.png", "tensorboard/notes.txt"))
        raise KeyboardInterrupt

    monkeypatch.setattr("tinsmith.language.task.load_language_task", add_files_and_fail)
    assert finetune()[0] == 130
    assert contents("run") == planted != {}


def test_the_demo_and_export_write_only_where_nothing_is(model_folder, monkeypatch):
    monkeypatch.setattr(demo, "MODEL", str(model_folder))
    planted = plant(".", "taken/config.json", "taken.gguf", "new.partial/notes.txt", "new.old/notes.txt")
    assert main(["demo", "--out", "taken"]) == 2
    for out, status in {"taken": 2, "taken.gguf": 2, "new": 0}.items():
        assert main(["export", str(model_folder), "--out", out, "--device", "cpu"]) == status
    assert_there(planted)


def test_bench_only_appends_to_its_file_and_leaves_its_scratch_folder_alone(monkeypatch):
    def measure(name, request):
        with request.folder() as folder:
            plant(folder, "model/config.json", "saved")
        yield Table(name, [])

    monkeypatch.setattr("tinsmith.cli.bench._tables", measure)
    planted = plant("scratch", "model/config.json", "saved")
    Path("results.jsonl").write_text("mine\n")
    assert main(["bench", "offload", "--device", "cpu", "--scratch", "scratch", "--save", "results.jsonl"]) == 0
    first, added = Path("results.jsonl").read_text().splitlines()
    assert (first, json.loads(added)["benchmark"]) == ("mine", "offload")
    assert contents("scratch") == planted


def test_offloading_leaves_the_other_files_of_its_folder(finetune):
    planted = plant("state", "notes.txt")
    with after_step(1, lambda: planted.update(plant("state", *(f"{each.name}.mine" for each in contents("state"))))):
        assert finetune("--steps", 1, "--offload-dir", "state")[0] == 0
    assert contents("state") == planted


@pytest.mark.parametrize(("umask", "method"), [(0o027, "full"), (0o002, "lora")])
def test_every_file_has_the_mode_of_the_umask(finetune, umask, method):
    before = os.umask(umask)
    try:
        finetune("--steps", 1, "--method", method)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in contents("run")} == {0o666 & ~umask}


def test_no_file_of_a_run_quotes_its_data(finetune):
    path = Path(write_chats("chats.jsonl"))
    path.write_text(path.read_text() + '{"messages": "a private remark"}\n')
    status, _, stderr = finetune("--data", path, "--skip-bad-records", "--steps", 1)
    assert (status, "a private remark" in stderr) == (0, True)
    assert [file for file, data in contents("run").items() if b"private" in data or b"tin 1" in data] == []
