"""Copies of modules for probes: the real code and configuration, with made-up fp32 weights on the CPU.

A copy reads nothing but shapes from the module's tensors, so those may be quantized, sharded or on the meta device. It
is cheap at any size, as the large matrices are in linear layers, and to a probe any linear map will do.
"""

import copy
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

_RANK = 8
_EMBEDDING_ROWS = 128
_MOST_VALUES = 1 << 22
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# What accelerate and torch.compile bind to the real module, and what says only how a module is run or was loaded.
_NOT_COPIED = _OF_EVERY_MODULE | {"forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "peft_config"}
_NOT_COPIED |= {"_output_capturing_hooks_installed", "__tinsmith_replay__"}
_NOT_MATHS = _NOT_COPIED | {"_is_hf_initialized", "gradient_checkpointing", "_gradient_checkpointing_func"}
_TAKES_KEYWORDS = 0x08  # of a code object's flags


class Noise:
    """Makes normally distributed fp32 tensors, which are the same in every probe."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").mul_(scale)


class LowRankLinear(nn.Module):
    """Stands in for a linear layer. Inputs of about 1 give outputs of about 1."""

    def __init__(self, in_features: int, out_features: int, has_bias: bool, noise: Noise) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.first = nn.Parameter(noise(_RANK, in_features, scale=in_features**-0.5))
        self.second = nn.Parameter(noise(out_features, _RANK, scale=_RANK**-0.5))
        self.bias = nn.Parameter(noise(out_features, scale=0.5)) if has_bias else None

    @property
    def weight(self) -> Tensor:
        """Most models ask only for its dtype. One that computes with a large one fails its probe."""
        shape = (self.out_features, self.in_features)
        return (
            self.second @ self.first
            if shape[0] * shape[1] <= 2 * _MOST_VALUES
            else torch.tensor(torch.nan).expand(shape)
        )

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(nn.functional.linear(x, self.first), self.second, self.bias)


def unwrapped(module: Any) -> Any:
    """The layer under peft's wrappers."""
    while type(module).__module__.startswith("peft."):
        inner = [module._modules.get(name) for name in ("base_layer", "token_adapter", "original_module")]
        if (found := next((each for each in inner if each is not None), None)) is None:
            break
        module = found
    return module


def linear_widths(module: nn.Module) -> tuple[int, int] | None:
    """The inputs and outputs of a linear layer, however it is stored or adapted."""
    layer = unwrapped(module)
    kind = type(layer)
    if kind.__name__ == "Conv1D":
        return layer.nx, layer.nf
    # A model's own subclass, such as a router, may compute anything.
    is_own = kind.__module__.startswith(("transformers.models", "transformers_modules"))
    if (is_own and kind.forward is not nn.Linear.forward) or not hasattr(layer, "out_features"):
        return None
    return (layer.in_features, layer.out_features) if hasattr(layer, "in_features") else None


def stand_in(
    module: nn.Module,
    changes: Mapping[str, Any] | None = None,
    replace: Callable[[nn.Module], nn.Module | None] = lambda module: None,
) -> Any:
    """A copy without hooks. Two copies of one module have the same weights.

    Args:
        module: It is only read.
        changes: Attributes for the copy. A `torch.Size` stands for a made-up parameter of that shape.
        replace: Given each module within `module`, it may return what takes that one's place.
    """
    noise, configs = Noise(), dict[int, Any]()

    def copy_of(source: Any, changed: Mapping[str, Any]) -> Any:
        source = unwrapped(source)
        if widths := linear_widths(source):
            return LowRankLinear(*widths, getattr(source, "bias", None) is not None, noise)
        kind: Any = type(source)
        if is_table := hasattr(source, "num_embeddings") and hasattr(source, "embedding_dim"):
            kind = getattr(kind, "_tinsmith_original", kind) if isinstance(source, nn.Embedding) else nn.Embedding
            shape = torch.Size((min(source.num_embeddings, _EMBEDDING_ROWS), source.embedding_dim))
            changed = {"weight": shape, "padding_idx": None, **changed}
        made = object.__new__(kind)
        nn.Module.__init__(made)
        if is_table:
            vars(made).update(max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False)
        for name, value in vars(source).items():
            if name not in _NOT_COPIED and name not in changed:
                vars(made)[name] = False if name == "gradient_checkpointing" else attribute(value)
        for name, value in source._parameters.items():
            if name not in changed:
                made._parameters[name] = None if value is None else nn.Parameter(_made_up(value.shape, noise))
        made._buffers.update({name: attribute(each) for name, each in source._buffers.items() if name not in changed})
        for name, child in source._modules.items():
            if name not in changed:
                other = None if child is None else replace(child)
                made._modules[name] = copy_of(child, {}) if other is None and child is not None else other
        for name, value in changed.items():
            setattr(made, name, nn.Parameter(_made_up(value, noise)) if isinstance(value, torch.Size) else value)
        return made

    def attribute(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, configs)
        if not isinstance(value, Tensor):
            return copy.copy(value) if type(value) in (list, dict, set) else value
        if value.is_floating_point():  # frequencies and scales, which are positive
            return _made_up(value.shape, noise).abs()
        is_read = not value.is_meta and value.numel() <= _MOST_VALUES
        return value.to("cpu", copy=True) if is_read else torch.zeros((), dtype=value.dtype).expand(value.shape)

    return copy_of(module, changes or {})


def _made_up(shape: torch.Size, noise: Noise) -> Tensor:
    """No value of a vector is near 0 or 1, where a gain or a gate would hide what it multiplies."""
    if shape.numel() > _MOST_VALUES:
        return torch.empty(shape, device="meta")
    if len(shape) > 1:
        return noise(*shape, scale=max(1, shape[-1]) ** -0.5)
    values = noise(*shape)
    return values.sign() / 4 + values.tanh() / 2


def signature(module: nn.Module, *, deep: bool = True, any_layer: bool = False) -> Hashable:
    """Equal for two modules whose stand-ins compute alike. It holds their code, which a library may replace.

    Unless it is `deep`, it leaves out the module's children. With `any_layer`, a `layer_idx` counts only as it does
    in a layer that takes a cache.
    """
    known: dict[int, Hashable] = {}

    def of_module(source: Any, descends: bool = True) -> Hashable:
        source = unwrapped(source)
        if widths := linear_widths(source):
            return widths, getattr(source, "bias", None) is not None
        settings = {name: value for name, value in vars(source).items() if name not in _NOT_MATHS}
        if isinstance(settings.get("layer_idx"), int) and (any_layer or _takes_keywords(type(source).forward)):
            settings["layer_idx"] = _settings_of_layer(settings.get("config"), settings["layer_idx"])
        children = {name: each for name, each in source._modules.items() if descends and each is not None}
        parts = tuple((name, of_module(child)) for name, child in children.items())
        return frozen(type(source)), frozen(settings), frozen(source._parameters), frozen(source._buffers), parts

    def frozen(value: Any) -> Hashable:
        if value is None or isinstance(value, bool | int | float | str | torch.dtype):
            return value
        if isinstance(value, Tensor):
            return value.shape
        if isinstance(value, dict):
            return tuple((name, frozen(each)) for name, each in value.items() if not str(name).startswith("_tinsmith"))
        if isinstance(value, list | tuple | set | frozenset):
            return tuple(map(frozen, value))
        if isinstance(value, type | PreTrainedConfig):
            if id(value) not in known:
                known[id(value)] = _code_of_class(value) if isinstance(value, type) else frozen(vars(value))
            return known[id(value)]
        return getattr(value, "__code__", None) or type(value).__qualname__

    return of_module(module, deep)


def _takes_keywords(forward: Any) -> bool:
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    return hasattr(forward, "__code__") and bool(forward.__code__.co_flags & _TAKES_KEYWORDS)


def _settings_of_layer(config: Any, index: int) -> list[Any]:
    """In a layer that takes a cache, the index is an address in that, and in the configuration's lists."""
    lists = [each for each in getattr(config, "__dict__", {}).values() if isinstance(each, list | tuple)]
    count = getattr(config, "num_hidden_layers", None)
    return [index == 0, *(each[index] for each in lists if index < len(each) == count)]


def _code_of_class(kind: type) -> Hashable:
    """Its methods, and the functions of the files that they are in."""
    owners = [each for each in kind.__mro__ if each.__module__ not in ("builtins", "torch.nn.modules.module")]
    files = {each.__module__: vars(sys.modules[each.__module__]) for each in owners if each.__module__ in sys.modules}
    return kind, functions_in(*map(vars, owners), *files.values())


def functions_in(*scopes: Mapping[str, Any]) -> Hashable:
    """The functions of these namespaces as they are now."""
    found = (each for scope in scopes for each in scope.values() if type(each) is type(functions_in))
    return tuple((each, each.__code__) for each in found)
