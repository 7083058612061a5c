"""peft's adapters for the tiny models, and plain models with the weights that a quantized one computes with."""

import copy
import functools

import peft
import torch

import tinsmith
from tinsmith.nn.quantized import QuantizedLinear

from support.families import stir

lora = functools.partial(peft.LoraConfig, task_type="CAUSAL_LM", r=4, lora_alpha=12, target_modules="all-linear")
lokr = functools.partial(
    peft.LoKrConfig, task_type="CAUSAL_LM", r=2, alpha=3, decompose_factor=4, target_modules="all-linear"
)


def adapted(model, config):
    """In training mode, with an adapter that is far from zero."""
    torch.manual_seed(0)
    return stir(peft.get_peft_model(model, copy.deepcopy(config)), only="default").train()


@torch.no_grad()
def dequantized_twin(model, scheme):
    """A copy with no class of Tinsmith's in it."""
    twin = copy.deepcopy(model)
    if scheme is not None:
        for name, layer in tinsmith.quantize(copy.deepcopy(model), scheme).named_modules():
            if isinstance(layer, QuantizedLinear):
                twin.get_submodule(name).weight.copy_(
                    layer.dequantized().t() if layer.was_conv1d else layer.dequantized()
                )
    return twin
