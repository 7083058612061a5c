"""Lets a model's int8 weights themselves train."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tinsmith.nn.quantized import QuantizedLinear
from tinsmith.nn.quantized_experts import quantized_stacks
from tinsmith.ops.quantization.trainable import Int8Weight


def unfreeze_int8(model: nn.Module) -> None:
    """Each quantized layer becomes what it was, with an `Int8Weight` for its parameter, and trains with its bias."""
    for module in model.modules():
        stacks = quantized_stacks(module)
        for stack in stacks:
            stack.dequantize_(_parameter(stack.weight, stack.quantized, is_turned=module.is_transposed))  # type: ignore[arg-type]
        if is_linear := isinstance(module, QuantizedLinear):
            is_conv1d = module.was_conv1d
            module.dequantize_(
                _parameter(module.weight.t() if is_conv1d else module.weight, module.quantized, is_conv1d)
            )
            if is_conv1d:
                module.__class__ = Conv1D
        if stacks or is_linear:
            module.requires_grad_()


def _parameter(values: Tensor, quantized: Tensor, is_turned: bool) -> Int8Weight:
    """Frozen bytes are in the order [out, in]. These must be in that of the gradient."""
    return Int8Weight.of(values.clone()) if is_turned else Int8Weight(quantized, values.shape, values.dtype)
