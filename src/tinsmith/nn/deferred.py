"""A parameter whose values stay in a file until something needs all of them.

It has its real shape, dtype and device, and is among the model's parameters like any other, so freezing, optimizers
and peft treat it as usual. A lookup reads just its rows. Any other use fills the same object, and makes it a plain
`nn.Parameter`.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils._pytree import tree_leaves

from tinsmith.nn.instances import override_methods
from tinsmith.nn.streamed import StreamedWeight

_BLOCK_ELEMENTS = 1 << 22
_INDEX_DTYPES = (torch.int64, torch.int32)
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}  # the properties that have values
_NEED_NO_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "_has_compatible_shallow_copy_type", "__dir__", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "new_empty", "new_zeros", "new_ones", "new_full"),
}


@dataclass(frozen=True)
class Source:
    """Both functions give new tensors on the CPU, in the dtype that is stored."""

    read: Callable[[slice], Tensor]  # a range of rows
    gather: Callable[[Tensor], Tensor] | None = None  # a row for each of some int64 indices on the CPU
    is_table: bool = True  # whether it is meant to stay in its file, and not only to be read later
    casts: tuple[torch.dtype, ...] = ()  # that the parameter has been through, in order


class DeferredParameter(nn.Parameter):
    """On the meta device it needs no source."""

    _source: Source | None

    @classmethod
    def like(cls, weight: Tensor, source: Source | None, device: torch.device) -> Self:
        """One with the shape, dtype and `requires_grad` of `weight`."""
        made = cls(_no_values(weight.shape, weight.dtype, device), weight.requires_grad)
        made._source = source and replace(source, casts=(*source.casts, weight.dtype))
        return made

    @property
    def is_table(self) -> bool:
        return self._source is None or self._source.is_table

    def read(self, rows: slice = slice(None)) -> Tensor:
        """These rows on the CPU. The parameter stays as it is."""
        if self._source is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")[rows]
        return _cast(self._source.read(rows), self._source)

    def fill(self, values: Tensor | None = None) -> None:
        """Becomes a plain parameter, with these values or else with its own."""
        with torch.inference_mode(False):
            if values is None:
                values = self.read().to(self.device) if self._source else self._placeholder()
            with torch._C.DisableTorchFunctionSubclass():
                self.data = values
        del self._source
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    def follow(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Takes the dtype and the device that `convert` gives a tensor, as a module's `to` would have it."""
        probe = convert(self.new_empty(0))
        if probe.is_meta != self.is_meta or not probe.is_floating_point():
            return self.fill()
        with torch._C.DisableTorchFunctionSubclass():
            self.data = _no_values(self.shape, probe.dtype, probe.device)
        if self._source is not None and self._source.casts[-1] != probe.dtype:
            self._source = replace(self._source, casts=(*self._source.casts, probe.dtype))
        return None

    def _placeholder(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.data

    def _look_up(self, indices: Any) -> Tensor | None:
        """`self[indices]`, if that can be read alone."""
        if not isinstance(indices, Tensor) or indices.dtype not in _INDEX_DTYPES:
            return None
        if self.requires_grad and torch.is_grad_enabled():
            return None
        shape = (*indices.shape, *self.shape[1:])
        if self._source is None:
            return self.new_empty(shape)
        if self._source.gather is None:
            return None
        # The device waits for the rows, and most tokens of a text are repeats.
        wanted = indices.cpu().flatten().long().contiguous()
        distinct, places = wanted.unique(return_inverse=True)
        has_repeats = len(distinct) < len(wanted)
        rows = _cast(self._source.gather(distinct if has_repeats else wanted), self._source).to(self.device)
        return (rows.index_select(0, places.to(self.device)) if has_repeats else rows).view(shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _NEED_NO_VALUES or (name in ("__get__", "__set__") and _property_name(func) not in _VIEWS):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **options)
        if (result := _without_loading(func, name, args, options)) is not NotImplemented:
            return result
        deferred = {id(each): each for each in tree_leaves((args, options)) if isinstance(each, cls)}
        for parameter in deferred.values():
            parameter.fill()
        return func(*args, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return memo.setdefault(id(self), self.like(self, self._source, self.device))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.fill()
        return self.__reduce_ex__(protocol)


def _without_loading(func: Any, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The result of a lookup, or of what a module's `to` does where nothing changes; or else `NotImplemented`."""
    first, rows = args[0] if args else None, None
    if func is functional.embedding and isinstance(args[1], DeferredParameter) and options.get("max_norm") is None:
        rows = args[1]._look_up(first)
    elif not isinstance(first, DeferredParameter):
        return NotImplemented
    elif name == "__getitem__":
        rows = first._look_up(_row_numbers(args[1], len(first)))
    elif name in ("to", "cpu", "cuda", "float", "half", "bfloat16", "double"):
        probe = first.new_empty(0)
        rows = first if func(probe, *args[1:], **options) is probe else None
    elif name == "__set__" and args[1] is first:
        return None
    return NotImplemented if rows is None else rows


def _row_numbers(index: Any, count: int) -> Tensor | None:
    """For an index that gives a copy of whole rows. A number or a slice gives a view."""
    if isinstance(index, list) and index and all(type(each) is int for each in index):
        index = torch.tensor(index, device="cpu")
    if not isinstance(index, Tensor) or index.dim() == 0 or index.dtype not in _INDEX_DTYPES:
        return None
    return torch.where(index < 0, index + count, index)


def _property_name(accessor: Any) -> str:
    described = accessor.__self__
    return str(getattr(described, "fget", described).__name__)


def _no_values(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """NaN, so that native code which gets past `__torch_function__` cannot give a wrong result in silence."""
    if device.type == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.full((), math.nan, dtype=dtype, device=device).expand(shape)


def _cast(values: Tensor, source: Source) -> Tensor:
    for dtype in source.casts:
        values = values.to(dtype)
    return values


@contextmanager
def one_at_a_time(model: nn.Module) -> Iterator[None]:
    """For adding an adapter, which may look at each layer's weight, as DoRA does.

    Whenever a module is put in place, the weights that have been filled and not changed are deferred again.
    """
    unread = (each for each in model.parameters() if isinstance(each, DeferredParameter) and not each.is_table)
    twins: dict[Any, DeferredParameter] = {each: copy.deepcopy(each) for each in unread}

    def put_back(*_: object) -> None:
        filled: list[Any] = [each for each in twins if type(each) is nn.Parameter]
        for weight in filled:
            twin = twins.pop(weight)
            if weight.dtype == twin.dtype and torch.equal(weight.detach().cpu(), twin.read()):
                weight.data = _no_values(weight.shape, weight.dtype, weight.device)
                weight.__class__, weight._source, twins[weight] = DeferredParameter, twin._source, twin

    with register_module_module_registration_hook(put_back):
        yield


def row_blocks(weight: Tensor) -> Iterator[Tensor]:
    """A deferred weight's rows on the CPU, a few megabytes at a time, or a streamed one's bytes. Others come whole."""
    if isinstance(weight, StreamedWeight):
        yield from weight.pieces()
        return
    if not isinstance(weight, DeferredParameter):
        yield weight
        return
    step = max(1, _BLOCK_ELEMENTS // max(1, weight.shape[1:].numel()))
    for start in range(0, len(weight), step):
        yield weight.read(slice(start, start + step))


def keep_deferred(layer: nn.Module) -> None:
    """Lets the layer's deferred `weight` stay so through `to`, a state dict and `torch.compile`."""
    override_methods(layer, _deferring)


def _deferring(base: Any) -> dict[str, Any]:
    def without_weight(layer: Any, method: Callable[..., Any], *arguments: Any) -> Any:
        weight, layer._parameters["weight"] = layer._parameters["weight"], None
        try:
            return method(layer, *arguments)
        finally:
            layer._parameters["weight"] = weight

    def apply(self: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if isinstance(self.weight, DeferredParameter):
            self.weight.follow(convert)
        if isinstance(self.weight, DeferredParameter):
            return without_weight(self, base._apply, convert, recurse)
        return base._apply(self, convert, recurse)

    def save_to_state_dict(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """peft asks for all of a state dict to save an adapter, and a detached weight would need its values."""
        if not isinstance(self.weight, DeferredParameter) or self.weight.requires_grad:
            return base._save_to_state_dict(self, destination, prefix, keep_vars)  # type: ignore[no-any-return]
        destination[f"{prefix}weight"] = self.weight
        return without_weight(self, base._save_to_state_dict, destination, prefix, keep_vars)  # type: ignore[no-any-return]

    forward = torch.compiler.disable(base.forward)
    return {"forward": forward, "_apply": apply, "_save_to_state_dict": save_to_state_dict}
