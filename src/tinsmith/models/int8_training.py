"""Makes a model's linear layers and experts int8 weights that train."""

from torch import nn

from tinsmith.errors import UsageError
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.nn.quantization import quantizable_layers, quantizable_stacks
from tinsmith.ops.quantization.weights import UNQUANTIZABLE, is_quantizable
from tinsmith.optim.int8 import as_int8


def hold_as_int8(model: nn.Module, like: nn.Module) -> None:
    """Reads the model's deferred weights one at a time. `like` is the same model without any, perhaps on meta."""
    for name in (*(f"{layer}.weight" for layer in quantizable_layers(like)), *quantizable_stacks(like)):
        owner, _, attribute = name.rpartition(".")
        weight = model.get_parameter(name)
        values = weight.read().to(weight.device) if isinstance(weight, DeferredParameter) else weight.detach()
        if not is_quantizable(values):
            raise UsageError(f"{name}: {UNQUANTIZABLE}")
        setattr(model.get_submodule(owner), attribute, as_int8(values))
    for weight in model.parameters():
        if isinstance(weight, DeferredParameter):
            weight.fill()
