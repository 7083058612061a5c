"""Lightning's mixed precision and clipping, held against torch's AdamW."""

import lightning
import pytest
import torch

from tinsmith.optim import AdamW


class Regression(lightning.LightningModule):
    def __init__(self, rule, **options):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.linspace(-1, 1, 64))
        # With a large epsilon a step is about proportional to its gradient, so the clipping shows.
        self.configure_optimizers = lambda: rule(self.parameters(), lr=0.1, eps=1.0, **options)

    def training_step(self, targets):
        return (self.weights - targets).square().sum()


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize("scaled", [False, True], ids=["bf16-mixed", "16-mixed"])
def test_gradient_clip_val_clips(scaled):
    def fitted(module, limit):
        precision = {"precision": "bf16-mixed"}
        if scaled:  # which it sets up by itself only for a GPU
            scaler = torch.amp.GradScaler("cpu")
            precision = {"plugins": lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, gradient_clip_val=limit, barebones=True, **precision
        )
        trainer.fit(module, torch.utils.data.DataLoader(torch.arange(4.0)))
        return module.weights

    found = fitted(Regression(AdamW, state_bits=32), 0.5)
    torch.testing.assert_close(found, fitted(Regression(torch.optim.AdamW), 0.5))
    assert (found - fitted(Regression(torch.optim.AdamW), None)).abs().max() > 0.1
