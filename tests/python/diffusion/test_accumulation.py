import torch

from tinsmith.optim import accumulation

from support import pipelines


def test_a_step_of_many_batches_rounds_each_gradient_about_once(saved, finetune, tmp_path, monkeypatch):
    sums, accumulate = {}, accumulation.accumulate

    def beside_float64(total, residual, term):
        sums.setdefault(id(total), (total, total.double()))[1].add_(term)
        accumulate(total, residual, term)

    monkeypatch.setattr(accumulation, "accumulate", beside_float64)
    options = ("--method", "lora", "--dtype", "bf16", "--batch-size", 1, "--grad-accum", 6, "--steps", 1)
    (photos := tmp_path / "photos").mkdir()
    pipelines.write_images(photos, [(40 + each, 40 + each) for each in range(6)])
    finetune(saved("sd"), tmp_path / "run", *options, "--data", photos, "--keep-checkpoints", 0)
    found, exact = (torch.cat([each.flatten() for each in column]) for column in zip(*sums.values(), strict=True))
    assert 0 < (found - exact).norm() < 1.05 * (exact.bfloat16() - exact).norm()
