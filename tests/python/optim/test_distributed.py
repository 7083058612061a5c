"""The optimizers under DDP and FSDP2, in two processes over gloo."""

import subprocess
import sys

import pytest
import torch

from tinsmith.errors import UsageError
from tinsmith.optim import AdamW, step_in_backward
from tinsmith.optim.shards import Split

from support import distributed_optimizers as scenarios

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_in_two_processes(tmp_path):
    subprocess.run([sys.executable, scenarios.__file__, tmp_path], check=True, timeout=900)
    assert all((tmp_path / f"{each.__name__}.{rank}").exists() for each in scenarios.SCENARIOS for rank in range(2))

    for rule in ("adamw 8", "lion 4"):  # saved by two, resumed by one
        models = [scenarios.make_model(torch.bfloat16) for _ in range(2)]
        unbroken, resumed = ((model, scenarios.RULES[rule](model.parameters(), lr=0.01)) for model in models)
        scenarios.given_steps(*unbroken, range(5))
        scenarios.load(*resumed, tmp_path / rule)
        scenarios.given_steps(*resumed, range(2, 5))
        scenarios.assert_same_weights([unbroken, resumed])


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_step_in_backward_refuses_ddp_of_one_process(wrapped_first):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.Linear(2, 2)

        def run():
            wrapped = torch.nn.parallel.DistributedDataParallel(model) if wrapped_first else None
            step_in_backward(AdamW(model.parameters()))
            wrapped = wrapped or torch.nn.parallel.DistributedDataParallel(model)
            wrapped(torch.ones(2)).sum().backward()

        with pytest.raises(UsageError, match="DDP"):
            run()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64])
def test_rows_are_shared_out_as_torch_does(size):
    for rows in (1, 5, 64, 101):
        lengths = [len(chunk) for chunk in torch.arange(rows).chunk(size)]
        assert torch.tensor(Split(size=size).bounds(rows)).diff().tolist() == lengths + [0] * (size - len(lengths))
