"""Loads a transformers model a tensor at a time, so that no more is ever in memory than the result and one weight.

transformers builds the model around placeholders, which settles its ties, buffers and dtypes; then each is filled.
"""

import copy
import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.messages import some_of
from tinsmith.models.expert_loading import ExpertLoader, quantize_stack, wanted_stacks
from tinsmith.models.files.stored_weights import Conversion, StoredWeights, conversions, locate_keys, placeholder
from tinsmith.models.layer_names import listed
from tinsmith.models.streamed_loading import Blocks, Supply
from tinsmith.nn.deferred import DeferredParameter
from tinsmith.nn.quantization import quantizable_layers, weight_of
from tinsmith.nn.quantized import QuantizedLinear, is_conv1d
from tinsmith.nn.streamed import StreamedWeight
from tinsmith.nn.weight_stream import stream_blocks
from tinsmith.ops.quantization import QuantizedLayout, dequantize_weight, quantize_weight


def empty_model(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model on the meta device. `model_class` may be one of transformers' Auto classes."""
    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("meta"):
        model: PreTrainedModel = build(copy.deepcopy(config), dtype=dtype)
    return model


def stream_model(
    empty: PreTrainedModel,
    stored: StoredWeights,
    device: torch.device,
    quantize: str,
    location: str,
    quantized_from: torch.dtype | None = None,
    only: Collection[str] | None = None,
    defer: Callable[[PreTrainedModel], None] | None = None,
    blocks: Blocks | None = None,
) -> PreTrainedModel:
    """A model like the `empty` one, with the stored weights. `location` is theirs, for messages.

    `quantized_from` is what a weight is cast to before it is quantized, if not to the model's dtype.
    `only` names the weights to quantize, if not all that can be.
    `defer` may give the model some `DeferredParameter`s before anything is read, and those are not.
    `blocks` says which stay on disk, and are streamed.
    """
    experts = ExpertLoader(empty, stored, quantize, only, blocks.names if blocks else ())
    keys = {name: key for name, key in unseen_keys(empty, stored).items() if name not in experts.files}
    expected = empty.state_dict()
    state = {key: stored.unread(key) for key in stored.shapes}
    for name, key in keys.items():
        shape = expected[name].shape if key in stored.quantized else stored.shapes[key]
        state[key] = placeholder(shape, expected[name].dtype)
    experts.hide(state)
    converted = _hide_conversions(empty, stored, state, blocks.names - experts.files.keys()) if blocks else {}
    model = build_around(empty, state, location)
    if defer is not None:
        defer(model)

    supplies = weight_supplies(model, stored, keys, device, quantize, location, quantized_from, only, converted)
    fill(model, supplies | experts.supplies(model, device, quantized_from), device, blocks)
    experts.keep_layout(model)
    model.to(device)
    return model


def weight_supplies(
    model: nn.Module,
    stored: StoredWeights,
    keys: Mapping[str, str],
    device: torch.device,
    quantize: str,
    location: str,
    quantized_from: torch.dtype | None = None,
    only: Collection[str] | None = None,
    converted: Mapping[str, Callable[[], Tensor]] | None = None,
) -> dict[str, Supply]:
    """For the tensors that have `keys` or are `converted`, and for any other weight that is still to be quantized."""
    aliases, pending = names_by_tensor(model), quantizable_weights(model, quantize, location, only)

    def held(name: str) -> Tensor:
        return cast(Tensor, operator.attrgetter(name)(model))

    def supply(name: str) -> Supply:
        unfilled, key, layer = held(name), keys.get(name), pending.get(name)
        shape, parts = unfilled.shape, [] if key is None else [stored.unread(key)]
        if key in stored.quantized:
            adopt = functools.partial(_adopt_quantized, model.get_submodule(name.removesuffix(".weight")), quantize)
            return Supply(lambda: stored.read(keys[name]).to(device), adopt, shape, torch.uint8, parts=parts)
        dtype = quantized_from if quantized_from and key and layer is not None else unfilled.dtype

        def read() -> Tensor:
            if key is not None:
                return stored.read_onto(key, device, dtype)
            if converted and name in converted:
                return converted[name]().to(device).to(dtype)
            return held(name)  # transformers has put it together

        if layer is None:
            return Supply(read, functools.partial(assign, model, aliases[name]), shape, dtype, parts=parts)
        convert = functools.partial(QuantizedLinear.convert, layer, scheme=quantize)
        return Supply(lambda: _quantized(name, layer, read(), quantize, device), convert, shape, dtype, quantize)

    names = dict.fromkeys([*keys, *(converted or ()), *pending])
    return {name: supply(name) for name in names if not isinstance(held(name), DeferredParameter)}


def fill(model: nn.Module, supplies: dict[str, Supply], device: torch.device, blocks: Blocks | None = None) -> None:
    """Gives the model these weights. Of its `blocks`, some then stream."""
    if blocks is not None:
        blocks.take_over(supplies, device)
    # The largest go first, while the device is still empty.
    for supply in sorted(supplies.values(), key=lambda each: -each.shape.numel()):
        supply.place(supply.read())
    if blocks is not None:
        stream_blocks(model)


def _hide_conversions(
    empty: PreTrainedModel, stored: StoredWeights, state: dict[str, Any], names: Collection[str]
) -> dict[str, Callable[[], Tensor]]:
    """transformers would load all that it joins or splits. Gives it placeholders for these, and returns readers."""

    def read(conversion: Conversion, name: str) -> Tensor:
        return conversion.read(stored, empty)[name].contiguous()

    readers: dict[str, Callable[[], Tensor]] = {}
    for conversion in (each for each in conversions(empty, stored.shapes) if each.name in names):
        made = conversion.read(StoredShapes(stored), empty)  # type: ignore[arg-type]
        # If transformers would convert the results once more, it must be given the parts.
        if locate_keys(empty, made) == {name: name for name in made}:
            for key in conversion.patterns:
                del state[key]
            for name, tensor in made.items():
                state[name] = placeholder(tensor.shape, empty.get_parameter_or_buffer(name).dtype)
                readers[name] = functools.partial(read, conversion, name)
    return readers


class StoredShapes:
    """Stands for the stored weights, to find out what a conversion makes of them."""

    def __init__(self, stored: StoredWeights) -> None:
        self._shapes = stored.shapes

    def read(self, key: str) -> Tensor:
        return torch.empty(self._shapes[key], device="meta")


def build_around(empty: PreTrainedModel, state: dict[str, Any], location: str) -> PreTrainedModel:
    """Has transformers load a model like `empty` from tensors, placeholders or unread ones, under their stored keys."""
    loaded: Any = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict=state,
        dtype=empty.config.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # refused below, by name
    )
    model: PreTrainedModel = loaded[0]
    missing = loaded[1]["missing_keys"]
    if not model.can_generate() and model.base_model is not model:  # a head for a new task does start at random
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
    check_complete([name for name, *_shapes in loaded[1]["mismatched_keys"]], missing, location)
    model.name_or_path = model.config.name_or_path = location
    return model


def quantizable_weights(
    model: nn.Module, quantize: str, location: str, only: Collection[str] | None = None
) -> dict[str, nn.Module]:
    """The linear layers to quantize, by the names of their weights. `only` is what an adapter's record lists."""
    layers = {} if quantize == "none" else quantizable_layers(model, routers=only is not None)
    if quantize != "none" and not layers:
        raise UsageError(f"{location} has no linear layer to quantize", Phrase("leave out {quantize}"))
    return listed({f"{name}.weight": layer for name, layer in layers.items()}, only)


def quantize_weights(model: nn.Module, scheme: str, location: str, only: Collection[str] | None = None) -> None:
    """Quantizes what `stream_model` would, in a model that already has its weights, or is on the meta device."""
    for name, layer in quantizable_weights(model, scheme, location, only).items():
        quantize_layer(name, layer, scheme, weight_of(layer).device)
    for name, stack in wanted_stacks(model, scheme, only).items():
        quantize_stack(name, stack, stack.weight.detach(), scheme, stack.weight.device)


def requantized(weight: Tensor, scheme: str) -> Tensor:
    """The values that an [out, in] weight has once it is quantized."""
    quantized = quantize_weight(weight, scheme)
    return dequantize_weight(quantized, QuantizedLayout.of(quantized), weight.dtype)


def quantize_layer(name: str, layer: nn.Module, scheme: str, device: torch.device) -> None:
    """Quantizes a linear layer in place, onto `device`."""
    QuantizedLinear.convert(layer, _quantized(name, layer, layer.get_parameter("weight"), scheme, device), scheme)


def _quantized(name: str, layer: nn.Module, weight: Tensor, scheme: str, device: torch.device) -> Tensor:
    try:
        return quantize_weight(weight.t() if is_conv1d(layer) else weight, scheme, device)
    except UsageError as error:
        raise UsageError(Phrase("{}: {}", name, error.cause), error.remedy) from None


def _adopt_quantized(layer: nn.Module, quantize: str, weight: Tensor) -> None:
    """Gives a plain layer the weight that a quantized one saved."""
    layout = QuantizedLayout.of(weight)
    if layout[1:] != weight_of(layer).shape:
        raise UsageError("a quantized weight does not have the shape that config.json gives", "restore the model's own")
    if quantize not in ("none", layout.scheme):
        remedy = Phrase("for {}, give {model} the original", Setting("quantize", quantize))
        raise UsageError(f"the model was saved as {layout.scheme}", remedy)
    QuantizedLinear.convert(layer, weight, layout.scheme)


def names_by_tensor(model: nn.Module) -> dict[str, list[str]]:
    """For the name of each parameter and buffer, all the names that the same tensor has."""
    groups = defaultdict(list)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        groups[id(tensor)].append(name)
    return {name: group for group in groups.values() for name in group}


def unseen_keys(model: PreTrainedModel, stored: StoredWeights) -> dict[str, str]:
    """By name, the key of each tensor that transformers need not see."""
    aliases = names_by_tensor(model)
    keys = {name: key for key, name in locate_keys(model, stored.shapes).items() if name in aliases}
    # Where both of two tied weights are stored, it compares them to decide whether they are tied after all.
    copies = Counter(aliases[name][0] for name in keys)
    return {name: key for name, key in keys.items() if copies[aliases[name][0]] == 1}


def check_complete(misfits: Collection[str], missing: Collection[str], location: str) -> None:
    """Refuses files in which weights have other shapes than the model's, or are missing."""
    if misfits:
        cause = f"{len(misfits)} weights of {location} do not have the shapes that its config.json gives"
        raise UsageError(f"{cause} ({some_of(misfits)})", "restore the config.json that was saved with them")
    if missing:
        cause = f"{location} lacks {len(missing)} of the model's weights, which would start at random"
        raise UsageError(f"{cause} ({some_of(missing)})", Phrase("give {model} a complete model"))


def assign(model: nn.Module, names: list[str], value: Tensor) -> None:
    """Replaces a parameter or a buffer under each of its tied names."""
    owner, _, attribute = names[0].rpartition(".")
    if isinstance(old := getattr(model.get_submodule(owner), attribute), nn.Parameter):
        value = nn.Parameter(value, requires_grad=old.requires_grad and not isinstance(value, StreamedWeight))
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)
