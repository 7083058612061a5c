"""The audit finds matmuls over 32,767 terms or more, and Tinsmith leaves none on MPS."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import tinsmith
from tinsmith import split_k
from tinsmith.audit import attention, mps_audit
from tinsmith.cli import main

from support.tiny_model import save_tiny_model, tiny_model

LONG = 32767
NARROW = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
PRODUCTS = {
    "mm": lambda left, right: left @ right,
    "bmm": lambda left, right: left.expand(2, -1, -1) @ right.expand(2, -1, -1).contiguous(),
    "einsum": lambda left, right: torch.einsum("ik,kj->ij", left, right),
    "addmm_": lambda left, right: torch.zeros(2, 3).addmm_(left, right),
    "baddbmm": lambda left, right: torch.baddbmm(torch.ones(3), left[None], right[None]),
    "linear": lambda left, right: functional.linear(left, right.t(), torch.ones(3)),
    "out": lambda left, right: torch.mm(left, right, out=torch.empty(2, 3)),
}


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_long_product_is_found_and_the_remedy_works(name):
    tinsmith.device()  # what came before the audit does not count
    left, right = torch.ones(2, LONG), torch.ones(LONG, 3)
    with mps_audit() as report:
        PRODUCTS[name](left[:, 1:], right[1:])
        assert not report.findings
        expected = PRODUCTS[name](left, right)
    assert kinds(report) == ["long-sum"]
    assert "32,767 terms" in report.findings[0].message
    assert "tinsmith.device()" in report.findings[0].remedy
    with mps_audit() as report:
        tinsmith.device()
        assert torch.equal(PRODUCTS[name](left, right), expected)
    assert not report.findings, report


def test_a_weights_gradient_over_a_long_batch_is_found():
    with mps_audit() as report:
        nn.Linear(4, 4)(torch.ones(16, 2048, 4)).sum().backward()
    (finding,) = report.findings
    assert finding.message.startswith("In the backward pass: This matmul sums over 32,768 terms")


def test_addbmm_is_not_split():
    with mps_audit() as report:
        tinsmith.device()
        torch.addbmm(torch.ones(3), torch.ones(1, 2, LONG), torch.ones(1, LONG, 3))
    assert kinds(report) == ["long-sum"]


def test_what_is_not_at_risk():
    left, right = torch.ones(2, LONG), torch.ones(LONG, 3)
    with mps_audit() as report:
        left.cpu() @ right.cpu(), left.int() @ right.int(), left @ right[:, 0], right @ right[:3]
    assert not report.findings, report


@pytest.mark.parametrize(("queries", "keys", "is_long"), [(16, LONG, True), (LONG, 16, True), (16, LONG - 1, False)])
def test_torchs_attention_in_training(queries, keys, is_long):
    query, key = (torch.empty(1, 1, length, 64, device="meta", requires_grad=True) for length in (queries, keys))
    assert ("long-sum" in [problem.kind for problem in attention.problems(query, key, key)]) == is_long


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_an_op_by_itself_is_clean(backend):
    hidden, weight = torch.ones(4, 8, requires_grad=True), torch.ones(LONG, 8, requires_grad=True)
    with tinsmith.use_backend(backend), mps_audit() as report:
        tinsmith.ops.linear_cross_entropy(hidden, weight, torch.arange(4)).backward()
    assert not report.findings, report


def test_attentions_portable_path_over_long_keys_is_clean():
    query, key = (torch.ones(1, 1, length, 8, requires_grad=True) for length in (16, LONG))
    with tinsmith.use_backend("torch"), mps_audit() as report:
        tinsmith.ops.attention(query, key, key, dropout_p=0.1).sum().backward()
    assert not report.findings, report


def test_a_wide_mlp_and_kept_logits_are_clean():
    model, tokens = tiny_model(**NARROW | {"vocab_size": LONG, "intermediate_size": LONG}), torch.arange(8)[None]
    tinsmith.patch(model, keep_logits=True)
    with mps_audit() as report:
        model(tokens, labels=tokens).logits.square().mean().backward()
    assert not report.findings, report


@pytest.mark.parametrize(
    ("vocab_size", "rows", "options"),
    [
        (40000, 1, "--method full --dtype bf16"),
        (260, 256, "--method full --dtype fp32"),
        (260, 256, "--method lora --quantize nf4 --dtype bf16"),
    ],
)
def test_a_whole_run_is_clean(vocab_size, rows, options, tmp_path, monkeypatch):
    terms, sum_in_pieces = set(), split_k._sum_in_pieces

    def counted(out, addend, left, *rest):
        terms.add(left.shape[-1])
        sum_in_pieces(out, addend, left, *rest)

    monkeypatch.setattr(split_k, "_sum_in_pieces", counted)
    data = tmp_path / "text.jsonl"
    data.write_text("".join(json.dumps({"text": f"{row:03} tin. " * 14}) + "\n" for row in range(rows + 1)))
    model = save_tiny_model(tmp_path / "model", vocab_size=vocab_size, **NARROW)
    options += f" --device cpu --steps 1 --seq-len 128 --batch-size {rows} --grad-accum 1 --held-out 0"
    with mps_audit() as report:
        status = main(["finetune", f"--model={model}", f"--data={data}", f"--out={tmp_path / 'run'}", *options.split()])
    assert status == 0
    assert not report.findings, report
    assert max(vocab_size, rows * 128) in terms
