"""A run's adapter, on any kind of model: its options, and going on from one that was saved."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from torch import nn

from tinsmith.errors import Phrase, Setting, UsageError
from tinsmith.models.adapters.folder import SavedAdapter
from tinsmith.models.layer_names import quantized_layers
from tinsmith.nn.quantized_experts import quantized_stacks
from tinsmith.runs.settings import Settings

if TYPE_CHECKING:
    from tinsmith.models.adapters.injection import AdapterOptions

# peft takes seconds to import, so the modules that need it are imported only by a run with an adapter.


def adapter_options(settings: Settings) -> "AdapterOptions":
    from tinsmith.models.adapters.injection import AdapterOptions

    return AdapterOptions(**{each.name: getattr(settings, each.name) for each in fields(AdapterOptions)})


def describe_start(settings: Settings, adapter: SavedAdapter | None, model: nn.Module) -> list[str]:
    """Notes on what the options alone do not tell."""
    scheme = quantization_scheme(model)
    parts = "linear layers and the experts" if any(map(quantized_stacks, model.modules())) else "linear layers"
    notes = [] if scheme == "none" else [f"the {parts} are frozen and quantized to {scheme}"]
    if settings.trains_int8:
        notes.append("the linear layers and any experts train as int8, with stochastic rounding")
    elif adapter is not None and settings.method == "full":
        merged = f"the adapter in {settings.model} is merged into {adapter.base}, and every weight is trained"
        notes.append(f"{merged}; {Setting('method', adapter.method)} would go on training the adapter")
    elif adapter is not None:
        notes.append(f"training goes on from the adapter in {settings.model}, over {adapter.base}")
    return notes


def quantization_scheme(model: nn.Module) -> str:
    return next((each.scheme for each in quantized_layers(model).values()), "none")


def check_continuation(settings: Settings, adapter: SavedAdapter, empty: Callable[[], nn.Module] | None = None) -> None:
    """Refuses options that the adapter was not made with. `empty` builds its base on the meta device."""
    from tinsmith.models.adapters.injection import AdapterOptions, has_targets, read_options

    if settings.trains_int8:
        cause = Phrase("{method:full} {quantize:int8} starts from whole weights, and {} is an adapter", settings.model)
        raise UsageError(cause, Phrase("`tinsmith export` it, and give {model} the result"))
    saved, targets = read_options(adapter), settings.target_layers
    if empty is not None and targets and settings.method == saved.method and has_targets(adapter, empty(), targets):
        saved = replace(saved, target_layers=targets)
    for each in fields(AdapterOptions):
        asked, present = getattr(settings, each.name), getattr(saved, each.name)
        if asked is not each.default and (set(asked) != set(present) if isinstance(asked, tuple) else asked != present):
            fix = f"give {Setting('method', present)}" if each.name == "method" else f"leave out {Setting(each.name)}"
            anew = Phrase("`tinsmith export` it and give {model} the result to start a new one")
            cause = Phrase("the adapter in {} was made with another {}", settings.model, Setting(each.name))
            raise UsageError(cause, Phrase("{} to go on training it, or {}", fix, anew))
