"""Which layers of a model get an adapter, in the words of peft's configuration."""

from collections.abc import Sequence
from typing import Any

import peft
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch import nn
from transformers.pytorch_utils import Conv1D

from tinsmith.errors import Phrase, UsageError
from tinsmith.nn.experts import is_experts
from tinsmith.nn.quantization import routers_of
from tinsmith.nn.quantized_experts import stacks_of

ALL_LINEAR = "all-linear"
EXPERTS = "experts"

_HALVES = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}  # as the files of most mixtures name them
# A fused Mamba scan reads this layer's weight and never calls it, so peft refuses it in some families.
_READ_BY_A_SCAN = "out_proj"


def choose_targets(model: nn.Module, wanted: Sequence[str] | None) -> tuple[str | list[str], list[str]]:
    """peft's `target_modules`, and its `target_parameters`, which are stacks of experts. None is the default."""
    layers = dict(model.named_modules())
    if not wanted or tuple(wanted) == (ALL_LINEAR,):
        return _default_targets(model, layers), []
    stacks = [f"{name}.{stack.name}" for name, layer in layers.items() for stack in stacks_of(layer)]
    modules, parameters = [], set()
    for target in wanted:  # each must match, whereas peft is content if any one does
        found = [layer for name, layer in layers.items() if _ends_in(name, target)]
        owner, dot, last = target.rpartition(".")
        spellings = (target, owner + dot + _HALVES.get(last, last))
        if found and all(map(is_experts, found)):
            parameters |= {f"{target}.{stack.name}" for layer in found for stack in stacks_of(layer)}
        elif found:
            modules.append(target)
        elif ending := next((each for each in spellings if any(_ends_in(name, each) for name in stacks)), None):
            parameters.add(ending)
        else:
            names = {name.rpartition(".")[2] for name, each in layers.items() if isinstance(each, nn.Linear | Conv1D)}
            names |= {each for name in stacks for each in (name.split(".")[-2], ".".join(name.split(".")[-2:]))}
            remedy = Phrase("{target_layers} takes {}", ", ".join(sorted(names)))
            raise UsageError(f"the model has no layer {target!r}", remedy)
    return modules, sorted(parameters)


def as_target_layers(config: dict[str, Any]) -> tuple[str, ...]:
    """The inverse of `choose_targets`, from a saved configuration."""
    modules, parameters = config.get("target_modules") or (), sorted(config.get("target_parameters") or ())
    owners = [name.rpartition(".")[0] for name in parameters]
    stacks = (
        owner if owner and owners.count(owner) > 1 else name for owner, name in zip(owners, parameters, strict=True)
    )
    return (*((modules,) if isinstance(modules, str) else modules), *dict.fromkeys(stacks))


def _ends_in(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _default_targets(model: nn.Module, layers: dict[str, nn.Module]) -> str | list[str]:
    """peft's "all-linear" would take in the experts too, with an adapter for each, and their routers."""
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    attention = {name.rpartition(".")[2] for name in linear if "attn." in name or "attention." in name}
    if attention and any(_ends_in(name, EXPERTS) for name in layers):
        return sorted(attention)
    scans = [name for name, layer in layers.items() if hasattr(layer, "A_log") and _is_refused_by_peft(model)]
    if not scans and not any(map(is_experts, layers.values())):
        return ALL_LINEAR
    head = getattr(model, "get_output_embeddings", lambda: None)()
    left = {head, *(part for router in routers_of(model).values() for part in router.modules())}
    left |= {layers.get(f"{name}.{_READ_BY_A_SCAN}") for name in scans}
    # With their parents' names, or peft would take a shared expert's "down_proj" for the routed experts' too.
    return sorted({".".join(name.split(".")[-2:]) for name in linear if layers[name] not in left})


def _is_refused_by_peft(model: nn.Module) -> bool:
    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, _READ_BY_A_SCAN)
    except ValueError:
        return True
    return False
