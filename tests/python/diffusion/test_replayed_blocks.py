import peft
import pytest
import torch

import tinsmith
from tinsmith.diffusion import passes
from tinsmith.diffusion.families import FAMILIES
from tinsmith.diffusion.passes import blocks_of, checkpoint_blocks, replay_blocks
from tinsmith.replay import layers

from support import pipelines


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("family", [name for name, each in FAMILIES.items() if each.denoiser == "transformer"])
def test_replaying_changes_no_bit(family, checkpoints, monkeypatch):
    for module in (layers, passes):  # the widest block's input is between the limits of a layer and of a block
        monkeypatch.setattr(module, "most_elements", lambda _: 2048 if family == "z_image" else 300)
    torch.manual_seed(0)
    model, inputs = pipelines.denoiser(family), pipelines.denoiser_inputs(family)
    inputs |= {name: each[:1] for name, each in inputs.items() if len(each) == 2}
    adapted = r".*\.(to_[qv]|add_k_proj|to_add_out|to_qkv_mlp_proj)"
    model.add_adapter(peft.LoraConfig(r=2, target_modules=adapted, init_lora_weights=False))
    tinsmith.patch(model)
    checkpoint_blocks(blocks_of(model) * checkpoints)

    def step():
        output, trained = model(**inputs).sample[0], [each for each in model.parameters() if each.requires_grad]
        return output, torch.autograd.grad(output.square().sum(), trained, materialize_grads=True)

    expected, tapes = step(), replay_blocks(blocks_of(model))
    for _ in range(3):
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert tapes.refusals == []
    assert tapes.tapes
