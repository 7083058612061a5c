"""Tinsmith's optimizer and attention in someone else's loop, also beside optimum-quanto and LyCORIS."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

import tinsmith

from support import pipelines
from support.runners import CPU, REAL_GPUS

EXAMPLE = Path(__file__).parents[3] / "examples" / "diffusion_with_accelerate.py"
BEST = next(iter(REAL_GPUS), CPU)


@pytest.fixture
def run(saved, photos, tmp_path, monkeypatch, capsys):
    def run(out, *options):
        AcceleratorState._reset_state(reset_partial_state=True)
        usual = ["--resolution=16", "--steps=4", "--lr=1e-2", "--save-every=2", f"--out={tmp_path / out}"]
        monkeypatch.setattr(sys, "argv", ["example", str(saved("sd-v")), str(photos), "a dog", *usual, *options])
        with BEST.running("adam"), tinsmith.use_backend("auto"), torch.backends.cudnn.flags(deterministic=True):
            variables = runpy.run_path(str(EXAMPLE), run_name="__main__")
        (final,) = (tmp_path / out / "final").glob("*.safetensors")
        return variables | {"final": load_file(final), "losses": re.findall(r"loss (\S+)", capsys.readouterr().out)}

    yield run
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("options", [(), ("--lokr", "--int8")])
def test_the_example_trains_in_bf16_and_resumes_exactly(options, run, tmp_path):
    whole = run("whole", *options)
    resumed = run("resumed", *options, f"--resume={tmp_path / 'whole' / 'checkpoint-2'}")
    assert resumed["losses"] == whole["losses"][2:]
    torch.testing.assert_close(resumed["final"], whole["final"], rtol=0, atol=0)
    assert {parameter.dtype for parameter in whole["trained"]} == {torch.bfloat16}
    assert any(type(module).__name__ == "QLinear" for module in whole["unet"].modules()) == bool(options)
    (halfway,) = (tmp_path / "whole" / "checkpoint-2").glob("*.safetensors")
    moved = [not torch.equal(each, whole["final"][name]) for name, each in load_file(halfway).items() if each.dim() > 1]
    assert sum(moved) > 0.9 * len(moved)


@pytest.mark.parametrize("patched_first", [True, False])
def test_flux_learns_beside_quantos_weights_and_a_lycoris_adapter(patched_first):
    import lycoris
    from optimum import quanto

    inputs, losses = pipelines.denoiser_inputs("flux"), []
    for is_ours in (False, True):
        torch.manual_seed(0)
        model = pipelines.denoiser("flux").requires_grad_(False)
        if is_ours and patched_first:
            tinsmith.patch(model)
        quanto.quantize(model, weights=quanto.qint8)
        quanto.freeze(model)
        lycoris.LycorisNetwork.apply_preset({"target_module": ["FluxAttention", "FeedForward"]})
        adapter = lycoris.create_lycoris(model.requires_grad_(False), linear_dim=2, algo="lokr", factor=4)
        adapter.apply_to()
        assert not is_ours or not tinsmith.patch(model).left
        optimizer = (tinsmith.optim.AdamW8bit if is_ours else torch.optim.AdamW)(adapter.parameters(), lr=0.1)
        losses.append([])
        for _ in range(8):
            (loss := model(**inputs).sample.square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[-1].append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[1][-1] < 0.9 * losses[1][0]
