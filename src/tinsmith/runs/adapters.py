"""A run's adapter, on any kind of model: its options, and going on from one that was saved."""

from dataclasses import fields
from typing import TYPE_CHECKING

from torch import nn

from tinsmith.data.options import flag
from tinsmith.errors import UsageError
from tinsmith.models.adapters.folder import SavedAdapter
from tinsmith.nn.quantized import QuantizedLinear
from tinsmith.runs.settings import Settings

if TYPE_CHECKING:
    from tinsmith.models.adapters.injection import AdapterOptions

# peft takes seconds to import, so the modules that need it are imported only by a run with an adapter.


def adapter_options(settings: Settings) -> "AdapterOptions":
    from tinsmith.models.adapters.injection import AdapterOptions

    return AdapterOptions(**{each.name: getattr(settings, each.name) for each in fields(AdapterOptions)})


def describe_start(settings: Settings, adapter: SavedAdapter | None, model: nn.Module) -> list[str]:
    """Notes on what the options alone do not tell."""
    notes = (
        []
        if quantization_scheme(model) == "none"
        else [f"the linear layers are frozen and packed as {quantization_scheme(model)}"]
    )
    if adapter is not None and settings.method == "full":
        notes.append(
            f"the adapter in {settings.model} is merged into {adapter.base}, and every weight is trained; "
            f"--method {adapter.method} would go on training the adapter"
        )
    elif adapter is not None:
        notes.append(f"training goes on from the adapter in {settings.model}, over {adapter.base}")
    return notes


def quantization_scheme(model: nn.Module) -> str:
    return next((module.scheme for module in model.modules() if isinstance(module, QuantizedLinear)), "none")


def check_continuation(settings: Settings, adapter: SavedAdapter) -> None:
    from tinsmith.models.adapters.injection import AdapterOptions, read_options

    saved = read_options(adapter)
    for each in fields(AdapterOptions):
        asked, present = getattr(settings, each.name), getattr(saved, each.name)
        if asked is not each.default and (set(asked) != set(present) if isinstance(asked, tuple) else asked != present):
            remedy = f"give --method {present}" if each.name == "method" else f"leave out {flag(each.name)}"
            raise UsageError(
                f"the adapter in {settings.model} was made with another {flag(each.name)}; {remedy} to go on "
                "training it, or `tinsmith export` it and give --model the result to start a new one"
            )
