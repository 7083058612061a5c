import pytest
import torch
from torch.torch_version import TorchVersion

import tinsmith
from tinsmith import devices
from tinsmith.cli import main
from tinsmith.errors import UsageError

from support.runs import write_chats
from support.tiny_model import save_tiny_model

CPU = torch.device("cpu")


def pretend(monkeypatch, *, mps=False, cards=0):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)


@pytest.mark.parametrize(("mps", "cards", "best"), [(True, 1, "mps"), (False, 2, "cuda"), (False, 0, "cpu")])
def test_the_best_device_is_picked(monkeypatch, mps, cards, best):
    pretend(monkeypatch, mps=mps, cards=cards)
    assert tinsmith.device() == torch.device(best)


@pytest.mark.parametrize("name", ["cpu", "cuda", "cuda:1", torch.device("cuda", 0)])
def test_a_named_device_is_returned(monkeypatch, name):
    pretend(monkeypatch, cards=2)
    assert tinsmith.device(name) == torch.device(name)


@pytest.mark.parametrize("name", ["mps", "cuda:2", "cuda:-1", "cuda:256", "meta", "gpu", ""])
def test_any_other_name_is_refused_with_the_choices(monkeypatch, name):
    pretend(monkeypatch, cards=2)
    with pytest.raises(UsageError, match="this machine has: cuda:0, cuda:1, cpu"):
        tinsmith.device(name)


def pretend_system(monkeypatch, system, release, version):
    monkeypatch.setattr(devices.platform, "system", lambda: system)
    monkeypatch.setattr(devices.platform, "release", lambda: release)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))


@pytest.mark.parametrize(("version", "claims_mps"), [("2.15.0", False), ("2.16.1", False), ("2.15.0.dev1", True)])
def test_macos_14_with_a_newer_torch_gets_the_cpu_only_by_name(monkeypatch, version, claims_mps):
    pretend(monkeypatch, mps=claims_mps)
    pretend_system(monkeypatch, "Darwin", "23.6.0", version)
    for name in (None, "mps", torch.device("mps", 0)):
        with pytest.raises(UsageError, match=r"needs macOS 15.*torch==2\.14.*`device='cpu'`"):
            tinsmith.device(name)
    assert devices.available_devices() == [tinsmith.device("cpu")]


@pytest.mark.parametrize("system", ["Darwin 23.6.0 2.14.1", "Darwin 24.0.0 2.16.0", "Linux 23.1.0 2.16.0"])
def test_other_systems_keep_their_gpu(monkeypatch, system):
    pretend(monkeypatch, mps=True)
    pretend_system(monkeypatch, *system.split())
    assert tinsmith.device().type == "mps"


def test_no_run_starts_on_the_cpu_of_such_a_mac(monkeypatch, tmp_path, capsys):
    options = [f"--model={save_tiny_model(tmp_path / 'model')}", f"--data={write_chats(tmp_path / 'chats.jsonl', 8)}"]
    pretend(monkeypatch)
    pretend_system(monkeypatch, "Darwin", "23.6.0", "2.16.0")
    assert main(["finetune", *options, f"--out={tmp_path / 'run'}"]) == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "this Mac has macOS 14" in message
    assert "--device cpu" in message


def test_the_doctor_fails_such_a_mac(monkeypatch, capsys):
    pretend(monkeypatch)
    pretend_system(monkeypatch, "Darwin", "23.6.0", "2.16.0")
    assert main(["doctor"]) == 1
    assert "this Mac has macOS 14" in capsys.readouterr().out


@pytest.mark.parametrize(("capability", "fast"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_bf16_is_fast_on_cards_from_ampere_on(monkeypatch, capability, fast):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.has_fast_bf16(torch.device("cuda")) is fast


def test_bf16_is_slow_on_a_cpu_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert not devices.has_fast_bf16(CPU)


def test_bf16_is_slow_on_x86_capped_at_avx2(monkeypatch):
    monkeypatch.setattr(devices.platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    assert not devices.has_fast_bf16(CPU)


def test_the_cpu_is_described():
    assert 0 < devices.memory_in_use(CPU) < devices.usable_memory(CPU)
    assert devices.device_name(CPU).strip()


@pytest.mark.parametrize(("text", "is_limited"), [("1048576\n", True), ("max\n", False)])
def test_a_containers_limit_bounds_the_cpus_memory(monkeypatch, tmp_path, text, is_limited):
    (tmp_path / "limit").write_text(text)
    monkeypatch.setattr(devices, "_CONTAINER_LIMITS", (tmp_path / "absent", tmp_path / "limit"))
    assert (devices.usable_memory(CPU) == 1 << 20) == is_limited
