"""`tinsmith doctor --report`: how it keeps the file, and what each part finds."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import psutil
import pytest
import torch

import tinsmith
from tinsmith import ops
from tinsmith.bench import BENCHMARKS
from tinsmith.bench.harness import Row, Table
from tinsmith.bench.models import Workload
from tinsmith.cli import main
from tinsmith.doctor import Context, Part, machine, memory, report, self_tests, timing, training, worker
from tinsmith.doctor.commands import on_the_kernels
from tinsmith.doctor.privacy import Scrubber
from tinsmith.errors import KernelUnavailableError
from tinsmith.native import library, routing
from tinsmith.optim.self_test import SQUARE_SUM


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tinsmith.training.run.plot_loss", lambda *arguments: None)


@pytest.fixture
def context(tmp_path):
    return Context(main, tmp_path)


@pytest.fixture
def doctor(monkeypatch):
    """Runs the command with these of support/doctor_parts.py after the real first part. Gives its status and parts."""

    def run(*names, options=()):
        listing = Part("listing", "support.doctor_parts:listing", names)
        monkeypatch.setattr(report, "FIRST_PARTS", (report.FIRST_PARTS[0], listing))
        return main(["doctor", "--report", "report.json", *options]), written() if Path(
            "report.json"
        ).exists() else None

    return run


def written():
    return json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)


def test_a_report_that_passes(doctor, capsys):
    status, found = doctor("sound", "skipping", "sound", "alone")
    assert (status, found["passed"], found["ended"]) == (0, True, True)
    assert [part["status"] for part in found["parts"]] == ["passed", "passed", "skipped", "passed", "passed"]
    versions, sizes = found["parts"][0]["findings"][:2]
    assert torch.__version__.startswith(versions["versions"]["torch"])
    assert sizes["memory_bytes"] == psutil.virtual_memory().total
    first, second, alone = (found["parts"][index]["findings"][0]["process"] for index in (1, 3, 4))
    assert os.getpid() != first == second != alone
    assert "all passed" in capsys.readouterr().out
    assert os.listdir() == ["report.json"]  # noqa: PTH208


def test_a_part_that_goes_wrong_loses_nothing_else(doctor, capsys):
    status, found = doctor("raising", "crashing", "exiting", "sound")
    assert (status, found["passed"], found["ended"]) == (1, False, True)
    _, raising, crashing, exiting, sound = found["parts"]
    assert raising["findings"][1] == {"failure": ["ValueError: no good"]}
    assert "in raising" in "".join(raising["log"])
    assert crashing["findings"][1]["failure"][0].startswith(f"crashed: signal {signal.SIGSEGV:d}")
    assert crashing["log"][0] == "failed assertion in the driver"
    assert "in crashing" in "".join(crashing["log"])
    assert exiting["findings"] == [{"failure": ["crashed: exit status 0"]}]
    assert sound["status"] == "passed"
    assert len({part["findings"][0]["process"] for part in (raising, crashing, sound)}) == 3
    assert "failed: raising, crashing, exiting" in capsys.readouterr().out


def test_a_part_that_hangs_is_stopped(doctor, monkeypatch):
    run = worker.Worker.run

    def impatient_once_it_hangs(self, part):
        with monkeypatch.context() as patch:
            for item in run(self, part):
                if part.name == "hanging":
                    patch.setattr(worker, "PATIENCE_SECONDS", 0.2)
                yield item

    monkeypatch.setattr(worker.Worker, "run", impatient_once_it_hangs)
    status, found = doctor("hanging", "sound")
    _, hanging, sound = found["parts"]
    assert (status, sound["status"]) == (1, "passed")
    assert hanging["findings"][1]["failure"][0].startswith("hung")
    assert "in hanging" in "".join(hanging["log"])
    assert not psutil.pid_exists(hanging["findings"][0]["process"])


def test_an_interrupted_report_keeps_what_it_has(doctor, monkeypatch):
    run = worker.Worker.run

    def interrupted(self, part):
        for item in run(self, part):
            yield item
            if part.name == "hanging":
                assert [each["status"] for each in written()["parts"]] == ["passed", "passed", "unfinished"]
                raise KeyboardInterrupt

    monkeypatch.setattr(worker.Worker, "run", interrupted)
    status, found = doctor("sound", "hanging", "sound")
    assert (status, found["passed"], found["ended"]) == (130, False, False)
    assert not psutil.pid_exists(found["parts"][-1]["findings"][0]["process"])


def test_only_chooses_parts_and_a_mistake_in_it_leaves_no_file(doctor, capsys):
    assert doctor("sound", options=["--only", "sund"]) == (2, None)
    assert "no part has 'sund'" in capsys.readouterr().err
    status, found = doctor("raising", "sound", options=["--only", "sou"])
    assert (status, [part["name"] for part in found["parts"]]) == (0, ["machine", "sound"])
    assert main(["doctor", "--only", "sound"]) == 2


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("mine", "exists already"),
        (".", "exists already"),
        ("link", "exists already"),
        ("absent/report.json", "cannot write"),
        ("mine/report.json", "cannot write"),
        ("n" * 250, "cannot write"),  # there is no name for its next version
    ],
    ids=lambda each: each[:20],
)
def test_a_path_is_refused_before_any_part_runs(path, message, capsys, monkeypatch):
    monkeypatch.delattr(report, "Worker")
    Path("mine").write_text("notes")
    Path("link").symlink_to("nowhere")
    assert main(["doctor", "--report", path]) == 2
    assert message in capsys.readouterr().err
    assert (sorted(each.name for each in Path().iterdir()), Path("mine").read_text()) == (["link", "mine"], "notes")


def test_the_report_holds_no_path_or_name(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "Jo O'Hara"))
    monkeypatch.setenv("USER", "johara")
    monkeypatch.setenv("TINSMITH_OTHER", "/Volumes/Secret disk")
    _, found = doctor("telling")
    text = Path("report.json").read_text()
    for personal in ("Secret", "Hara", "johara", str(tmp_path), sys.prefix, tinsmith.__path__[0], "tinsmith-doctor"):
        assert personal not in text
    names, compiler, _ = found["parts"][1]["findings"]
    assert names == {"nested": [{"name": "<user>@<host>"}]}
    assert compiler["failure"][0] == "<path>/glu.metal:3:1: error: no type"
    assert '"<tinsmith>/doctor/worker.py", line' in "".join(found["parts"][1]["log"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'File "{torch.__path__[0]}/nn/x.py", line 3', 'File "<site>/torch/nn/x.py", line 3'),
        ("No such file: '/Volumes/My Disk/tax return.txt'", "No such file: '<path>'"),
        ("/opt/Jo's work/glu.h:12:3: error: x", "<path>/glu.h:12:3: error: x"),
        ("cannot open ~/Clients/acme, sorry", "cannot open <path>, sorry"),
        ("at file:///Users/someone/notes", "at file://<path>"),
        ("g++ -I/Users/jo/acme -c", "g++ -I<path> -c"),
        ("[Jos-MacBook-Pro.local:41] jos-macbook-pro, JO and jo_cache", "[<host>:41] <host>, <user> and <user>_cache"),
        ("/System/Library/Frameworks/Metal.framework/metal_math:5:1: note", None),
        ("program_source:7:9: error: x = a / b; y /= 2; // join (n)/2, 3 GB/s /* major */", None),
    ],
)
def test_what_is_taken_out_and_what_stays(text, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/Users/jo")
    monkeypatch.setattr(socket, "gethostname", lambda: "Jos-MacBook-Pro.local")
    assert Scrubber(tmp_path).text(text) == (expected or text)


def test_the_process_that_keeps_the_report_imports_no_torch():
    script = "import sys, tinsmith.cli.doctor, tinsmith.doctor.machine; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_mac_without_mps_fails(context, monkeypatch):
    assert not any("failure" in each for each in self_tests.describe_devices(context))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert {"failure": "torch finds no MPS device on this Mac"} in self_tests.describe_devices(context)


def test_the_footprint_is_read_where_macos_puts_it():
    usage = machine.ResourceUsage  # by offsetof and sizeof, in Apple's header
    assert (usage.lifetime_max_phys_footprint.offset, len(bytes(usage()))) == (240, 296)
    assert (machine.peak_footprint() or 0) > 2**26 if sys.platform == "darwin" else machine.peak_footprint() is None


def test_a_broken_kernel_fails_its_self_test_with_the_log_and_any_run_that_needs_it(gpu_runner, context):
    library.ops()._replace_source("square_sum_fp16", "int broken(no_such_type x) { return 0; }")
    library.ops()._replace_source("glu_fp16", "int broken(no_such_type x) { return 0; }")
    routing.forget_verdicts()
    x = torch.ones(2, 8, dtype=torch.float16, device=gpu_runner.device)
    try:
        findings = list(self_tests.test(context, SQUARE_SUM.name))
        with pytest.raises(KernelUnavailableError, match="glu"), on_the_kernels(emulate=gpu_runner.name == "emulator"):
            ops.glu(x, x)
    finally:
        library.ops()._replace_source("square_sum_fp16", "")
        library.ops()._replace_source("glu_fp16", "")
        routing.forget_verdicts()
    (failed,) = [each for each in findings if "failure" in each]
    assert failed["variant"] == "torch.float16"
    assert "square_sum_fp16" in failed["failure"] or "no_such_type" in failed["failure"]


def test_a_hybrid_trains_on_the_kernels_to_the_cpus_losses(gpu_runner, context):
    expected, got, verdict = training.compare(context, "hybrid", "qlora", "bf16")
    assert "failure" not in verdict
    assert got["losses"] == pytest.approx(expected["cpu_losses"], rel=0.01)
    assert got["losses"][-1] < got["losses"][0] - 1
    assert {"gated_delta_backward", "expert_glu", "dequantize", "adam"} <= got["launches"].keys()


@pytest.mark.parametrize(
    ("got", "expected", "passes"),
    [
        ([6, 5.01, 4], [6, 5, 4], True),
        ([6, 5.2, 4], [6, 5, 4], False),
        ([6, math.nan, 4], [6, 5, 4], False),
        ([6, 6, 6], [6, 6, 6], False),  # nothing was learnt, so the runs show nothing
    ],
)
def test_losses_are_judged_by_what_was_learnt(got, expected, passes):
    assert ("failure" not in training.judge(got, expected, 0.05)) == passes


def test_a_run_is_measured_beside_its_plan(context, monkeypatch):
    monkeypatch.setattr(memory, "place_under_test", lambda: routing.CPU)
    monkeypatch.setattr(memory, "_ON_A_CPU", Workload("tiny", 1, 32))
    plan, run = memory.measure(context, "qlora")
    assert 0 < plan["planned"]["weights_bytes"] < plan["planned"]["peak_bytes"]
    assert run["measured"]["resident_bytes"] == pytest.approx(psutil.Process().memory_info().rss, rel=0.3)
    assert len(run["step_seconds"]) == 3


@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        ("", "", True),
        ("", "fails here: NotImplementedError", True),
        ("", "wrong: off by 40%", False),
        ("fails here: RuntimeError", "", False),
    ],
)
def test_only_a_wrong_result_or_a_failure_of_ours_fails_a_timing(ours, theirs, passes):
    notes = {"tinsmith": ours, "eager torch": theirs}
    rows = [Row(name, None if note else 1.5, note=note) for name, note in notes.items()]
    assert ("failure" not in timing.finding_of(Table("RoPE", rows))) == passes


def test_an_op_is_timed_beside_torch_and_no_other_peer(context, monkeypatch):
    monkeypatch.setattr(timing, "place_under_test", lambda: routing.CPU)
    monkeypatch.setattr("tinsmith.bench.ops._workloads", lambda _: [(4, torch.float32)])
    monkeypatch.setattr("tinsmith.bench.ops.copy_bytes_per_millisecond", lambda _: 1.0)
    (found,) = timing.measure(context, "glu")
    assert [row["name"] for row in found["rows"] if row["milliseconds"] > 0] == ["tinsmith", "eager torch"]


def test_every_part_is_listed(context):
    parts = [part for first in report.FIRST_PARTS[2:] for part in resolve_name(first.function)(context)]
    assert {part.name.split()[0] for part in parts} == {"self-test", "training", "memory", "timing"}
    assert all(callable(resolve_name(part.function)) for part in (*report.FIRST_PARTS, *parts))
    assert {part.arguments[0] for part in parts if part.name.startswith("timing")} <= BENCHMARKS.keys()
