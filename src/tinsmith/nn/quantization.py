"""Decides which layers of a model are quantized, and quantizes them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from tinsmith.errors import Phrase, UsageError
from tinsmith.native.dtypes import FLOAT_DTYPES
from tinsmith.nn.adapter_layers import patch_quantized_adapters
from tinsmith.nn.expert_adapters import is_parameter_adapter
from tinsmith.nn.experts import follows_its_flags, is_experts
from tinsmith.nn.quantized import DequantizedConv1D, QuantizedLinear, is_conv1d
from tinsmith.nn.quantized_experts import Stack, quantized_stacks, stacks_of
from tinsmith.ops.quantization import check_scheme, quantize_weight
from tinsmith.ops.quantization.weights import UNQUANTIZABLE, is_quantizable

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, scheme: str, *, skip: Iterable[str] = ()) -> Model:
    """Freezes the model's linear layers and experts, and quantizes them to "int8" or "nf4", in place. Returns it.

    Heads, routers, tied weights and adapters are left as they are, and so are the modules named in `skip`.
    """
    check_scheme(scheme)
    if not isinstance(model, nn.Module):
        raise UsageError(f"quantize takes a torch.nn.Module; got {type(model).__name__}")
    present = {each.scheme for module in model.modules() for each in quantized_parts(module).values()}
    if present - {scheme}:
        raise UsageError(f"this model is already quantized, and not to {scheme}", "load the original again first")
    skip = [skip] if isinstance(skip, str) else list(skip)
    layers, stacks = quantizable_layers(model, skip), quantizable_stacks(model, skip)
    if not layers and not stacks and not present:
        raise UsageError("this model has no layer to quantize: no nn.Linear or Conv1D but its head or tied ones")
    for name, part in (*layers.items(), *stacks.items()):  # first, so that a refusal leaves the model as it was
        if not is_quantizable(weight_of(part)):
            raise UsageError(f"{name or 'the layer'}: {UNQUANTIZABLE}")
    for layer in layers.values():
        QuantizedLinear.convert(layer, quantize_weight(weight_of(layer), scheme), scheme)
    for stack in stacks.values():
        stack.adopt(stack.quantize(stack.weight.detach(), scheme, stack.weight.device), scheme)
    patch_quantized_adapters(model)
    if next(model.parameters(), None) is None:
        next(module for module in model.modules() if isinstance(module, QuantizedLinear)).add_placeholder()
    return model


def quantized_parts(module: nn.Module) -> dict[str, QuantizedLinear | Stack]:
    """This module's own quantized weights, by their names in it."""
    if isinstance(module, QuantizedLinear):
        return {"weight": module}
    return {stack.name: stack for stack in quantized_stacks(module)}


def quantizable_layers(model: nn.Module, skip: Iterable[str] = (), *, routers: bool = False) -> dict[str, nn.Module]:
    """The linear layers that `quantize` takes, by name. The model may be on the meta device, once it is tied."""
    kept = (*_named(model, skip), *_heads_and_adapters(model), *(() if routers else routers_of(model).values()))
    left, owners = {id(part) for module in kept for part in module.modules()}, _owners(model)
    return {
        name: module
        for name, module in model.named_modules()
        if id(module) not in left and _is_linear(module) and _is_plain(module._parameters.get("weight"), owners)
    }


def quantizable_stacks(model: nn.Module, skip: Iterable[str] = ()) -> dict[str, Stack]:
    """Likewise the stacks of experts, by the names of their parameters."""
    left, owners = {id(part) for module in _named(model, skip) for part in module.modules()}, _owners(model)
    return {
        f"{name}.{stack.name}".removeprefix("."): stack
        for name, module in model.named_modules()
        for stack in stacks_of(module)
        if id(module) not in left and follows_its_flags(module) and _is_plain(stack.weight, owners)
    }


def routers_of(model: nn.Module) -> dict[str, nn.Module]:
    """By name, what chooses and weighs the experts. A small error in it would send a token to other ones."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        children: dict[str, Any] = dict(module.named_children())
        if any(is_experts(each.get_base_layer() if is_parameter_adapter(each) else each) for each in children.values()):
            routers = {key: each for key, each in children.items() if key.endswith(("router", "gate"))}
            found |= {f"{name}.{key}".removeprefix("."): each for key, each in routers.items()}
    return found


def weight_of(layer: Any) -> Tensor:
    """The weight of an `nn.Linear` or a `Conv1D`, as [out, in]."""
    weight: Tensor = layer.weight
    return weight.t() if is_conv1d(layer) else weight


def _is_linear(module: nn.Module) -> bool:
    """A subclass may compute anything."""
    return type(module) in (nn.Linear, DequantizedConv1D) or (is_conv1d(module) and "forward" not in vars(module))


def _is_plain(weight: Tensor | None, owners: Counter[int]) -> bool:
    """Any other is sharded, pruned, quantized or tied."""
    return (
        type(weight) is nn.Parameter and weight.dtype in FLOAT_DTYPES and weight.numel() > 0 and owners[id(weight)] == 1
    )


def _owners(model: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for module in model.modules() for parameter in module._parameters.values())


def _named(model: nn.Module, skip: Iterable[str]) -> Iterator[nn.Module]:
    for ending in skip:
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
