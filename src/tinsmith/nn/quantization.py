"""Decides which layers of a model are quantized, and quantizes them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from tinsmith.errors import Phrase, UsageError
from tinsmith.nn.adapter_layers import patch_quantized_adapters
from tinsmith.nn.quantized import DequantizedConv1D, QuantizedLinear, is_conv1d
from tinsmith.ops.quantization import check_scheme, quantize_weight
from tinsmith.ops.quantization.weights import UNQUANTIZABLE, is_quantizable

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, scheme: str, *, skip: Iterable[str] = ()) -> Model:
    """Freezes the model's linear layers and quantizes their weights to "int8" or "nf4", in place. Returns the model.

    Heads, tied weights and adapters are left as they are, and so are the modules named in `skip`.
    """
    check_scheme(scheme)
    if not isinstance(model, nn.Module):
        raise UsageError(f"quantize takes a torch.nn.Module; got {type(model).__name__}")
    present = {module.scheme for module in model.modules() if isinstance(module, QuantizedLinear)}
    if present - {scheme}:
        raise UsageError(f"this model is already quantized, and not to {scheme}", "load the original again first")
    layers = quantizable_layers(model, skip)
    if not layers and not present:
        raise UsageError("this model has no layer to quantize: no nn.Linear or Conv1D but its head or tied ones")
    for name, layer in layers.items():  # first, so that a refusal leaves the model as it was
        if not is_quantizable(weight_of(layer)):
            raise UsageError(f"{name or 'the layer'}: {UNQUANTIZABLE}")
    for layer in layers.values():
        QuantizedLinear.convert(layer, quantize_weight(weight_of(layer), scheme), scheme)
    patch_quantized_adapters(model)
    if next(model.parameters(), None) is None:
        next(module for module in model.modules() if isinstance(module, QuantizedLinear)).add_placeholder()
    return model


def quantizable_layers(model: nn.Module, skip: Iterable[str] = ()) -> dict[str, nn.Module]:
    """The layers that `quantize` takes, by name. The model may be on the meta device, once its weights are tied."""
    left = {id(part) for module in (*_named(model, skip), *_heads_and_adapters(model)) for part in module.modules()}
    owners = Counter(id(parameter) for module in model.modules() for parameter in module._parameters.values())
    return {
        name: module
        for name, module in model.named_modules()
        if id(module) not in left and _is_plain(module) and owners[id(module.weight)] == 1
    }


def weight_of(layer: Any) -> Tensor:
    """The weight of an `nn.Linear` or a `Conv1D`, as [out, in]."""
    weight: Tensor = layer.weight
    return weight.t() if is_conv1d(layer) else weight


def _is_plain(module: nn.Module) -> bool:
    """A subclass may compute anything, and a weight that is no plain parameter is sharded, pruned or quantized."""
    known = type(module) in (nn.Linear, DequantizedConv1D) or (is_conv1d(module) and "forward" not in vars(module))
    weight = module._parameters.get("weight")
    return known and type(weight) is nn.Parameter and weight.is_floating_point() and weight.numel() > 0


def _named(model: nn.Module, skip: Iterable[str]) -> Iterator[nn.Module]:
    for ending in [skip] if isinstance(skip, str) else skip:
        found = [module for name, module in model.named_modules() if f".{name}".endswith(f".{ending}")]
        if not found:
            cause = Phrase("{skip} names {!r}, but no module's name ends in that", ending)
            raise UsageError(cause, "see model.named_modules()")
        yield from found


def _heads_and_adapters(model: nn.Module) -> Iterator[nn.Module]:
    """transformers' and peft's classes are known by what they have, so that neither is imported."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if name in module._modules:
                yield getattr(module, name)
        # A head's errors go straight into the result, a new one has to be trained, and the fused loss reads its weight.
        if hasattr(type(module), "get_output_embeddings"):
            if isinstance(head := type(module).get_output_embeddings(module), nn.Module):  # type: ignore[attr-defined]
                yield head
            if getattr(type(module), "base_model_prefix", None) in module._modules:
                for child in module.children():  # of a model for a task: each is a model itself, or a head
                    if not any(hasattr(type(part), "base_model_prefix") for part in child.modules()):
                        yield child
