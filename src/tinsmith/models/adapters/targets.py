"""Which layers of a model get an adapter, in the words of peft's configuration."""

from collections.abc import Collection, Sequence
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

_ADAPTABLE = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_HALVES = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}  # as the files of most mixtures name them
# A fused Mamba scan reads this layer's weight and never calls it, so peft refuses it in some families.
_READ_BY_A_SCAN = "out_proj"
_MIXER_INPUT = "in_proj"  # of a Mamba layer or a convolution, which stand in for attention in most layers of a hybrid


def choose_targets(
    model: nn.Module, wanted: Sequence[str] | None, trained: Collection[str] = ()
) -> tuple[str | list[str], list[str]]:
    """peft's `target_modules`, and its `target_parameters`, which are stacks of experts, or routers.

    None is the default, which "all-linear" names too. It takes no layer that a resumed run has not `trained`.
    """
    layers = dict(model.named_modules())
    wanted = wanted or (ALL_LINEAR,)
    default = _default_targets(model, layers) if ALL_LINEAR in wanted else []
    if trained and default:
        default = [target for target in default if any(f".{target}." in f".{name}" for name in trained)]
    if set(wanted) == {ALL_LINEAR}:
        return default or ALL_LINEAR, []
    stacks = [f"{name}.{stack.name}" for name, layer in layers.items() for stack in stacks_of(layer)]
    modules, parameters = _linear_layers(model, layers) if default is None else default, set()
    routers = set(routers_of(model).values())
    # Each must match, whereas peft is content if any one does.
    for target in (each for each in wanted if each != ALL_LINEAR):
        found = [layer for name, layer in layers.items() if _ends_in(name, target)]
        owner, dot, last = target.rpartition(".")
        spellings = (target, owner + dot + _HALVES.get(last, last))
        if found and all(map(is_experts, found)):
            parameters |= {f"{target}.{stack.name}" for layer in found for stack in stacks_of(layer)}
        elif any(isinstance(layer, _ADAPTABLE) for layer in found):
            modules.append(target)
        elif found and all(layer in routers and "weight" in layer._parameters for layer in found):
            parameters.add(f"{target}.weight")
        elif ending := next((each for each in spellings if any(_ends_in(name, each) for name in stacks)), None):
            parameters.add(ending)
        else:
            names = {name.rpartition(".")[2] for name, each in layers.items() if isinstance(each, nn.Linear | Conv1D)}
            names |= {each for name in stacks for each in (name.split(".")[-2], ".".join(name.split(".")[-2:]))}
            remedy = Phrase("{target_layers} takes {}", ", ".join(sorted(names)))
            kind = f"{target!r} is a {type(found[0]).__name__}, which takes no adapter" if found else None
            raise UsageError(kind or f"the model has no layer {target!r}", remedy)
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


def _default_targets(model: nn.Module, layers: dict[str, nn.Module]) -> list[str] | None:
    """None where peft's "all-linear" will do. In a mixture that would take in each expert, and the routers."""
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    attention = {name.rpartition(".")[2] for name in linear if "attn." in name or "attention." in name}
    if attention and any(_ends_in(name, EXPERTS) for name in layers):
        return sorted(attention | {_MIXER_INPUT for name in linear if _ends_in(name, _MIXER_INPUT)})
    is_special = _refused_outputs(model, layers) or any(map(is_experts, layers.values()))
    return _linear_layers(model, layers) if is_special else None


def _linear_layers(model: nn.Module, layers: dict[str, nn.Module]) -> list[str]:
    """All but the head, the routers and those that peft refuses."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    left = {head, *(part for router in routers_of(model).values() for part in router.modules())}
    left |= set(map(layers.get, _refused_outputs(model, layers)))
    linear = (name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D) and layer not in left)
    # With their parents' names, or peft would take a shared expert's "down_proj" for the routed experts' too.
    return sorted({".".join(name.split(".")[-2:]) for name in linear})


def _refused_outputs(model: nn.Module, layers: dict[str, nn.Module]) -> list[str]:
    scans = [name for name, layer in layers.items() if hasattr(layer, "A_log")]
    return [f"{name}.{_READ_BY_A_SCAN}" for name in scans] if scans and _is_refused_by_peft(model) else []


def _is_refused_by_peft(model: nn.Module) -> bool:
    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, _READ_BY_A_SCAN)
    except ValueError:
        return True
    return False
