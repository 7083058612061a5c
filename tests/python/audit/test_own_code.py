"""Tinsmith passes its own audit: it never needs `PYTORCH_ENABLE_MPS_FALLBACK`."""

import copy
import json

import pytest
import torch

import tinsmith
from tinsmith.audit import mps_audit
from tinsmith.cli import main
from tinsmith.errors import NonFiniteGradientWarning
from tinsmith.replay.calls import NotReplayableError
from tinsmith.replay.conditions import check_replay
from tinsmith.replay.passes import _other_values

from support.tiny_model import save_tiny_model

WIDTHS = [4, 8, 16, 32]


def parameters_on_mps(dtype):
    """One that is packed and ends in a part of a block, one that is strided too, and one too small to be packed."""
    tensors = [torch.randn(4099), torch.randn(65, 67).t(), torch.randn(5)]
    parameters = [torch.nn.Parameter(tensor.to("mps", dtype)) for tensor in tensors]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def assert_clean(report):
    assert not report.findings, report
    assert " in 0 ops" not in str(report)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", WIDTHS)
def test_optimizer(backend, dtype, bits):
    with tinsmith.use_backend(backend), mps_audit() as report:
        parameters = parameters_on_mps(dtype)
        before = parameters[0].clone()
        optimizer = tinsmith.optim.AdamW(parameters, lr=0.1, state_bits=bits, max_grad_norm=1.0)
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.step()
        assert not torch.equal(parameters[0], before)
    assert_clean(report)


@pytest.mark.parametrize("bits", WIDTHS)
def test_state_from_and_to_other_formats(bits):
    with tinsmith.use_backend("torch"), mps_audit() as report:
        parameters = parameters_on_mps(torch.bfloat16)
        theirs = torch.optim.AdamW(parameters)
        theirs.step()
        ours = tinsmith.optim.AdamW(parameters, state_bits=bits)
        ours.load_state_dict(theirs.state_dict())
        tinsmith.optim.AdamW(parameters, state_bits=4 if bits == 8 else 8).load_state_dict(ours.state_dict())
        theirs.load_state_dict(ours.torch_state_dict())
    assert_clean(report)


@pytest.mark.parametrize("limit", [None, 1.0])
def test_non_finite_gradient(limit):
    def step():
        parameters = parameters_on_mps(torch.bfloat16)
        parameters[0].grad[0] = float("nan")
        optimizer = tinsmith.optim.AdamW(parameters, max_grad_norm=limit)
        optimizer.step()
        optimizer.state_dict()

    with pytest.warns(NonFiniteGradientWarning), tinsmith.use_backend("torch"), mps_audit() as report:
        step()
    assert_clean(report)


@pytest.mark.parametrize(
    ("backend", "dtype", "family", "checkpointing"),
    [("torch", "bf16", "llama", "off"), ("auto", "fp32", "llama", "on"), ("torch", "bf16", "gpt2", "on")],
)
def test_finetune(backend, dtype, family, checkpointing, tmp_path):
    data = tmp_path / "chat.jsonl"
    exchanges = ([{"role": "user", "content": "?" * n}, {"role": "assistant", "content": "tin"}] for n in range(1, 21))
    data.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in exchanges))
    options = {
        "--model": save_tiny_model(tmp_path / "model", family, num_hidden_layers=1),
        "--data": data,
        "--out": tmp_path / "run",
        "--device": "cpu",
        "--dtype": dtype,
        "--steps": 2,
        "--grad-accum": 2,
        "--activation-checkpointing": checkpointing,
    }
    with tinsmith.use_backend(backend), mps_audit() as report:
        status = main(["finetune", *(f"{name}={value}" for name, value in options.items())])
    assert status == 0
    assert (tmp_path / "run" / "final" / "model.safetensors").is_file()
    assert_clean(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_of_a_first_replay(dtype):
    """Under the audit every pass runs eagerly, so replay's own few ops are called here."""
    with mps_audit() as report:
        eager = torch.randn(3, 5).to("mps", dtype)
        check_replay([eager.clone(), eager.long()], [eager, eager.long()])
        with pytest.raises(NotReplayableError, match="other results"):
            check_replay([_other_values(eager)], [eager])
    assert_clean(report)
