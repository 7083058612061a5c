"""RoPE. No module applies it: an attention's `forward` calls `apply_rotary_pos_emb`, a function of its source file.

So a patched attention runs its own `forward` with that one global name bound to `ops.rope`; see `with_globals`. The
probe runs a stand-in of the attention on the model's own angles, and notes the function's arguments. It then looks for
the `_Rotation` that gives what the function gives for those.
"""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tinsmith import ops
from tinsmith.models.patching import probing
from tinsmith.models.patching.stand_ins import Noise, linear_widths, signature, stand_in
from tinsmith.nn.instances import override_methods, overrides_of, runs_its_class_forward, with_globals

_FUNCTION = re.compile(r"_?apply_\w*(rotary|rope)\w*")
_POSITIONS = (0, 1, 2, 37, 1000, 5001, 70_003)  # the last are beyond the context, where some models rescale
_SHORTEST_CONTEXT = 64
_ROWS = 2
_AXES = 3  # of multimodal RoPE: time, height and width
# Which of a table's columns hold each angle once. transformers repeats it for both channels of its pair.
_COLUMNS: dict[str, Callable[[Tensor], Tensor]] = {
    "first half": lambda table: table[..., : table.shape[-1] // 2],
    "even": lambda table: table[..., ::2],
    "all": lambda table: table,
}
# How the function is given its tables, as a function that returns the cosines and the sines.
_TABLES: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "cos, sin": lambda cos, sin: (cos, sin),
    "cos, -sin": lambda cos, sin: (cos, -sin),
    "sin, cos": lambda sin, cos: (cos, sin),
    "complex": lambda table: (table.real, table.imag),
}


def fuse_rope(attention: nn.Module, owner: nn.Module | None) -> str | None:
    """Returns "" once it is fused, and otherwise why not. None if the module rotates nothing, as some layers do."""
    if any(isinstance(each, _Fused) for each in overrides_of(attention)):
        return ""
    code = getattr(inspect.unwrap(type(attention).forward), "__code__", None)
    if not (names := [name for name in getattr(code, "co_names", ()) if _FUNCTION.fullmatch(name)]):
        return None
    if not runs_its_class_forward(attention):
        return probing.REPLACED
    sources = [] if owner is None else [each for each in owner.children() if "Rotary" in type(each).__name__]
    if any(each._forward_hooks or not runs_its_class_forward(each) for each in sources):
        return "the module that makes its angles has a hook"
    key = (signature(attention), tuple(map(signature, sources)), _learn)
    found = probing.remembered(key, lambda: _learn(attention, sources, names))
    if found is None:
        return probing.differs(attention)
    if found.rotations:
        override_methods(attention, found)
    return "" if found.rotations else None


def has_rounded_frequencies(module: nn.Module) -> bool:
    buffers = module.named_buffers(recurse=False)
    return any(name.endswith("inv_freq") and buffer.element_size() < 4 for name, buffer in buffers)


@dataclass(frozen=True)
class _Rotation:
    """Stands for `function(*tensors, *tables)`, where the tensors are queries and keys, or one of them."""

    tensors: int
    tables: str
    columns: str
    pairs: str  # "halves" of the rotated channels, "neighbours", or neighbours that are "sorted" into halves
    heads_axis: int
    rest: tuple[Any, ...]  # the arguments after the tables, which must be as they were in the probe
    keywords: tuple[tuple[str, Any], ...]

    def in_place_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        count, columns, pairs, turned = self.tensors, _COLUMNS[self.columns], self.pairs, self.heads_axis == 2
        rest, keywords, cos_and_sin = self.rest, dict(self.keywords), _TABLES[self.tables]
        end = count + (1 if self.tables == "complex" else 2)

        def rotate(*args: Any, **kwargs: Any) -> Any:
            inputs, tables = args[:count], args[count:end]
            if args[end:] != rest or kwargs != keywords or tables[0].dim() != 3:
                return function(*args, **kwargs)
            if turned:
                inputs = tuple(x.transpose(1, 2) for x in inputs)
            if pairs == "sorted":
                inputs = tuple(x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in inputs)
            x: Any = inputs if count == 2 else inputs[0]
            output = ops.rope(x, *map(columns, cos_and_sin(*tables)), interleaved=pairs == "neighbours")
            if not turned:
                return output
            return tuple(each.transpose(1, 2) for each in output) if count == 2 else output.transpose(1, 2)

        return rotate


@dataclass(frozen=True)
class _Fused:
    rotations: tuple[tuple[str, _Rotation], ...]  # by the name of the function that each replaces

    def __call__(self, base: Any) -> dict[str, Any]:
        scope = inspect.unwrap(base.forward).__globals__
        ours = {name: rotation.in_place_of(scope[name]) for name, rotation in self.rotations}
        return {"forward": with_globals(base.forward, ours)}


def _learn(attention: nn.Module, sources: list[nn.Module], names: list[str]) -> _Fused | None:
    scope, copy = inspect.unwrap(type(attention).forward).__globals__, stand_in(attention).eval()
    calls: dict[str, list[probing.Call]] = {}

    def noting(name: str) -> Callable[..., Any]:
        def note(*args: Any, **kwargs: Any) -> Any:
            result = scope[name](*args, **kwargs)
            calls.setdefault(name, []).append((args, kwargs))
            return result

        return note

    forward, has_run = with_globals(type(attention).forward, {name: noting(name) for name in names}), False
    for arguments in _attention_arguments(copy, sources):
        # It may fail later on, as where it takes its keys from another layer.
        has_run |= probing.attempt(torch.no_grad()(forward), copy, **arguments) is not None
    rotations = {name: _rotation_of(scope[name], noted) for name, noted in calls.items()}
    found = tuple((name, rotation) for name, rotation in rotations.items() if rotation)
    return _Fused(found) if len(found) == len(rotations) and (found or has_run) else None


def _attention_arguments(copy: Any, sources: list[nn.Module]) -> Iterator[dict[str, Any]]:
    _, first, *others = inspect.signature(type(copy).forward).parameters.values()
    required = {each.name: None for each in others if each.default is each.empty and each.kind != each.VAR_KEYWORD}
    widths = [found[0] for found in map(linear_widths, copy.children()) if found]
    width = getattr(getattr(copy, "config", None), "hidden_size", 0)
    hidden = Noise(1)(_ROWS, len(_POSITIONS), widths[0] if widths and width not in widths else width)
    text = torch.tensor(_POSITIONS) + torch.arange(_ROWS)[:, None]
    given = required | {first.name: hidden, "position_ids": text}
    early = text % _SHORTEST_CONTEXT  # for angles from a table, which ends with the context
    if not sources:
        yield from (given, given | {"position_ids": early})
    for source in map(stand_in, sources):
        kinds: list[Any] = [()]
        if "layer_type" in inspect.signature(source.forward).parameters:
            own = getattr(copy, "layer_type", None)
            kinds = [(each,) for each in ([own] if own else sorted(set(source.config.layer_types)))]
        for kind, positions in itertools.product(kinds, (text, early, text + 11 * torch.arange(_AXES)[:, None, None])):
            tables = probing.attempt(source, hidden, positions, *kind)
            # A model with one axis gives a table for each of the three, or none.
            if tables is not None and (positions.dim() == 2 or tree_leaves(tables)[0].shape[:-1] == text.shape):
                yield given | {"position_embeddings": tables}


def _rotation_of(function: Callable[..., Any], noted: list[probing.Call]) -> _Rotation | None:
    (args, kwargs), noise = noted[0], Noise(2)
    count = sum(isinstance(each, Tensor) and each.dim() == 4 for each in args)
    is_complex = args[count].is_complex()
    rest = args[count + (1 if is_complex else 2) :]
    if count not in (1, 2) or not all(isinstance(each, int | None) for each in (*rest, *kwargs.values())):
        return None

    def agrees(rotation: _Rotation) -> bool:
        ours = rotation.in_place_of(lambda *_, **__: None)
        for (given, keywords), scale in zip(noted * 2, sorted(probing.SCALES[1:] * len(noted)), strict=True):
            inputs = tuple(noise(*each.shape, scale=scale) for each in given[:count])
            own, fused = (_with_tables(each, given[count:], keywords) for each in (function, ours))
            if not probing.same_results(own, fused, (inputs, {})):
                return False
        return True

    tables = [name for name in _TABLES if (name == "complex") == is_complex]
    forms = itertools.product(tables, _COLUMNS, ("halves", "neighbours", "sorted"), (1, 2))
    rotations = (_Rotation(count, *form, rest, tuple(kwargs.items())) for form in forms)
    return next((each for each in rotations if probing.attempt(agrees, each)), None)


def _with_tables(function: Callable[..., Any], rest: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[..., Any]:
    return lambda *inputs: function(*inputs, *rest, **keywords)
