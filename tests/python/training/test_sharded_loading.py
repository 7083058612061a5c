"""Under FSDP2 no process ever holds the whole model."""

import shutil
from pathlib import Path

import pytest
import torch

from support import forks, shard_probes
from support.runs import assert_same_run, checkpoints, losses, weights
from support.tiny_model import save_tiny_model


def held_shares():
    """For each process, its peak while it loads and what it then holds, as shares of the base's size."""
    size = Path("base/model.safetensors").stat().st_size
    return [[int(each) / size for each in Path(f"held-{rank}.txt").read_text().split()] for rank in (0, 1)]


@pytest.mark.parametrize(
    ("family", "more"),
    [("qwen3_moe", ""), ("llama", "--method lora --rank 1 --dora --target-layers up_proj,down_proj")],
    ids=["experts in full", "an adapter"],
)
def test_each_process_holds_its_shard_and_one_layer(command, chat_file, no_dry_run, family, more):
    sizes = {"num_hidden_layers": 4, "intermediate_size": 301, "num_experts": 4, "moe_intermediate_size": 64}
    save_tiny_model("base", family, num_experts_per_tok=4, **sizes)
    options = ["--model", "base", "--data", chat_file, "--device", "cpu", "--dtype", "fp32", *more.split()]
    options += ["--steps", 2, "--batch-size", 2, "--held-out", 0, "--save-every", 1, "--optimizer", "sgd"]
    assert command(*options, "--out", "alone")[0] == 0

    def run_sharded(*more):
        arguments = [*options, "--parallel", "fsdp", "--out", "run", *more]
        statuses, outputs = forks.as_torchrun(2, arguments, shard_probes.measure_loading)
        assert statuses == [0, 0], outputs
        assert all(peak < 0.75 for peak, _ in held_shares()), held_shares()
        assert sum(kept for _, kept in held_shares()) / 2 < 0.52, held_shares()
        return outputs[0]

    run_sharded()
    assert losses() == pytest.approx(losses("alone"), rel=1e-5)
    torch.testing.assert_close(weights(), weights("alone"))  # under the base's keys, too
    if more:
        return
    shutil.copytree("run", "unbroken")
    shutil.rmtree(checkpoints()[-1])
    assert "resuming after step 1" in run_sharded("--resume")
    assert_same_run("run", "unbroken")
