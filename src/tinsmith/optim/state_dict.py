"""Loads saved state, Tinsmith's at any width or torch's, and converts state to torch's form."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from tinsmith.errors import UsageError
from tinsmith.optim import shards
from tinsmith.optim.allocation import StateAllocator
from tinsmith.optim.encoding import decode_chunks
from tinsmith.optim.options import FOREIGN_OPTIONS, Group, check_foreign_options, numbered
from tinsmith.optim.rules import LION, SGD, Algorithm
from tinsmith.optim.state import (
    FORMAT_VERSION,
    WIDTHS,
    State,
    factor_fields,
    field_names,
    fields,
    is_quantized,
    shape_of,
)

# These say how an optimizer runs, and stay its own. What it computes comes from the checkpoint, as in torch.
_KEPT_ON_LOAD = ("state_bits", "compile_backend", "format_version")
_UNKNOWN_TO_TORCH = (*_KEPT_ON_LOAD, "seed", "max_grad_norm")


def read_state_dict(
    saved: Mapping[str, Any], groups: list[Group], live: Mapping[Tensor, State], allocator: StateAllocator
) -> tuple[list[Group], dict[Tensor, State]]:
    """The saved groups' options, and new state for the parameters of `groups`. Changes nothing."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise UsageError("this is not an optimizer's state dict: it needs the keys 'state' and 'param_groups'")
    theirs, ours = ([len(group["params"]) for group in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise UsageError(f"the saved groups hold {theirs} parameters, and this optimizer's hold {ours}")
    merged = [_merge_group(*pair, allocator.algorithm) for pair in zip(saved["param_groups"], groups, strict=True)]

    states: dict[Tensor, State] = {}
    keys = [key for group in merged for key in group["params"]]
    for index, (key, (number, parameter)) in enumerate(zip(keys, numbered(groups), strict=True)):
        source, group = saved["state"].get(key), merged[number]
        if not source or all(value is None for value in source.values()):  # torch's SGD may save None
            continue
        source = checked_state(source, parameter, allocator.algorithm, f"the saved state of parameter {key!r}")
        # A distributed checkpoint loads into the live tensors, which then need no copy.
        own = live.get(parameter) or {}
        is_alike = own.get("bits") == source["bits"] and allocator.is_usable(own, parameter, group)
        names = (*field_names(source["bits"], allocator.algorithm.moments), *allocator.factor_names())
        if is_alike and all(_same_memory(own[name], source[name]) for name in names):
            states[parameter] = own | {"step": source["step"]}
        else:
            states[parameter] = allocator.copy(source, parameter, group, index)
    return merged, states


def _merge_group(saved: Group, own: Group, algorithm: Algorithm) -> Group:
    signs = [f"no {name}" for name in algorithm.required if name not in saved]
    signs += [name for name in algorithm.refused if name in saved]
    version, newest = saved.get("format_version", 1), FORMAT_VERSION if signs else algorithm.format_version
    if version not in range(1, newest + 1):
        raise UsageError(
            f"this state has format version {version!r}, and this Tinsmith reads up to {newest}", "upgrade it"
        )
    if signs:
        ours = f"{'a' if algorithm is LION else 'an'} {algorithm.name} optimizer"
        raise UsageError(f"this state was not saved by {ours}: its groups have {signs[0]}")
    check_foreign_options({"amsgrad": saved.get("amsgrad", False)})
    taken = {name: value for name, value in saved.items() if name not in (*_KEPT_ON_LOAD, *FOREIGN_OPTIONS)}
    merged = own | taken
    # As in torch, AdamW's decay stays decoupled; and clipping that was asked for is never turned off unasked.
    if own.get("decoupled_weight_decay"):
        merged["decoupled_weight_decay"] = True
    if merged["max_grad_norm"] is None:
        merged["max_grad_norm"] = own["max_grad_norm"]
    algorithm.check_group(merged)
    return merged


def checked_state(saved: Mapping[str, Any], parameter: Tensor, algorithm: Algorithm, what: str) -> State:
    """The state in Tinsmith's form, except that torch's moments keep their dtype and strides."""
    bits, moments = saved.get("bits", 32), algorithm.moments
    # torch's SGD counts no steps. Its buffer shows that the first, which is not dampened, is past.
    step = saved.get("step", 1 if algorithm is SGD else None)
    factors = factor_fields(parameter.shape) if algorithm.is_factored else ()
    names = [*field_names(bits, moments), *(["shape"] if is_quantized(bits) else []), *(each.name for each in factors)]
    known = bits in WIDTHS or (bits == 0 and algorithm.may_lack_moments)
    if not known or step is None or not all(isinstance(saved.get(name), Tensor) for name in names):
        raise UsageError(f"{what} is neither Tinsmith's nor that of torch's {algorithm.name}: it holds {sorted(saved)}")
    if not 0 <= float(step) < 2**62:
        raise UsageError(f"{what} is damaged: its step is {step}")
    state: State = {"step": int(step), "bits": int(bits)} | {name: saved[name] for name in names}
    if "shape" in state:
        state["shape"] = shards.whole(state["shape"])
    shape = list(parameter.shape)
    if bits and shape_of(state, moments) != shape:
        raise UsageError(f"{what} is for shape {shape_of(state, moments)}, but the parameter has shape {shape}")
    if (found := [state[each.name].numel() for each in factors]) != [each.shape[0] for each in factors]:
        raise UsageError(f"{what} is for {found[0]} rows and {found[1]} columns, but the parameter has shape {shape}")
    for name, expected, dtype in (*fields(shape, bits, moments), *factors):
        tensor = state[name]
        plain = type(shards.local(tensor).data) is Tensor
        if not plain or tensor.shape != expected or (is_quantized(bits) and tensor.dtype != dtype):
            raise UsageError(f"{what} is damaged: {name!r} must be a plain {dtype} tensor of shape {list(expected)}")
    return state


def _same_memory(one: Tensor, other: Tensor) -> bool:
    """Empty shards have no address to tell them apart, so their splits must agree too."""
    parts = shards.local(one), shards.local(other)
    places = {(each.device, each.data_ptr(), each.dtype, each.shape, each.stride()) for each in parts}
    return len(places) == 1 and shards.split_of(one) == shards.split_of(other)


def as_primitive(option: Any) -> Any:
    """Schedulers and sweeps hand in numpy's numbers, which `torch.load(weights_only=True)` would refuse."""
    if type(option).__module__ == "numpy":
        return option.tolist()
    return type(option)(map(as_primitive, option)) if type(option) in (list, tuple) else option


def for_torch(saved: Mapping[str, Any], allocator: StateAllocator) -> dict[str, Any]:
    """One of Tinsmith's state dicts as torch would have written it, with whole float32 moments on the CPU."""
    algorithm, states = allocator.algorithm, {}
    for key, state in saved["state"].items():
        if not state or state["bits"] == 0:
            continue
        shape, names = shape_of(state, algorithm.moments), field_names(32, algorithm.moments)
        wide = {name: torch.empty(shape, dtype=torch.float32, device="cpu") for name in names}
        stored = list(map(shards.whole, allocator.tensors(state)))
        for start, stop, moments in decode_chunks(stored, state["bits"], 0, prod(shape)):
            for target, values in zip(wide.values(), moments, strict=True):
                target.view(-1)[start:stop].copy_(values)
        step = torch.tensor(state["step"], dtype=torch.float32, device="cpu")
        states[key] = {"step": step, **wide}
    groups = [
        {name: value for name, value in group.items() if name not in _UNKNOWN_TO_TORCH} | dict(algorithm.torch_defaults)
        for group in saved["param_groups"]
    ]
    return {"state": states, "param_groups": groups}
