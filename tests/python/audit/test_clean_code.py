"""Ordinary PyTorch code that runs on a Mac must have no findings, and the audit must not change its results."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

from tinsmith.audit import mps_audit

# "cpu" in a variable is how a script names the device that it chose.
pytestmark = pytest.mark.parametrize("device", ["cpu", "mps"])


def train_conv_net(device):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1)),
        *(nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4), nn.SiLU(), nn.Upsample(scale_factor=2, mode="bilinear")),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(device)
    losses = []
    for _ in range(2):
        loss = nn.functional.cross_entropy(model(torch.randn(2, 3, 8, 8).to(device)), torch.tensor([0, 1]).to(device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_conv_net(device):
    with mps_audit() as report:
        losses = train_conv_net(device)
    assert not report.findings, report
    assert losses == train_conv_net("cpu")


def test_language_model(device, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    with mps_audit() as report:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device).train()
        tokens = torch.arange(3, 27, device=device).view(2, 12)
        mask = tokens > 4
        model(tokens, attention_mask=mask, labels=tokens).loss.backward()
        model.eval().generate(tokens, attention_mask=mask, max_new_tokens=3, do_sample=True, top_p=0.9, pad_token_id=0)
    assert {finding.kind for finding in report.findings} == {"stored-scores"}, report


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SGD", "Adam", "Adafactor", "Adagrad", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop")),
        ("AdamW", {"foreach": True}),
        ("AdamW", {"fused": True}),
    ],
)
def test_torch_optimizers(device, name, options):
    with mps_audit() as report:
        layer = nn.Linear(4, 4, bias=False, device=device)
        optimizer = getattr(torch.optim, name)(layer.parameters(), **options)
        layer(torch.ones(2, 4, device=device)).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.step()
    assert not report.findings, report


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(device, kind):
    with mps_audit() as report:
        layer = kind(4, 4).to(device)
        layer(torch.ones(3, 2, 4, device=device))[0].sum().backward()
        with torch.inference_mode():
            layer(torch.ones(3, 2, 4, device=device))
    assert not report.findings, report


def test_scratch_that_torch_widens_on_the_cpu_alone(device):
    with mps_audit() as report:
        matrix = torch.rand(3, 3, device=device, requires_grad=True)
        (torch.quantile(matrix, 0.3) + torch.renorm(matrix, 2, 0, 0.5).sum()).backward()
    assert not report.findings, report


def test_everyday_handling_of_tensors(device):
    file = io.BytesIO()
    with mps_audit() as report:
        values = torch.rand(3, 3, device=device)
        values[values > 0.5] = 0.25
        torch.save(values, file)
        file.seek(0)
        torch.testing.assert_close(torch.load(file, map_location=device), values)
        assert str(values).startswith("tensor(")
        assert values.cpu().numpy().tolist() == values.tolist()
        torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(values)
        with torch.device("meta"):
            nn.Linear(2**16, 2**16, dtype=torch.float64)
    assert not report.findings, report
