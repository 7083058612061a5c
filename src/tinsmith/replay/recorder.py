"""Watches a pass below autograd and autocast, and lists the calls that compute.

A tensor is known by its storage and its place there, so the calls that only make views leave no trace. Whatever a tape
would wrongly freeze is refused before it happens.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tinsmith.replay import generators
from tinsmith.replay.calls import Buffer, Call, NotReplayableError, View, listed

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ASK_OF_SHAPES = ("aten::is_same_size", "aten::_fused_sdp_choice", "aten::sym_", "prim::")
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
# These reach a tensor's values without the dispatcher.
_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__)


class _Place(NamedTuple):
    """Of a buffer in its storage, in bytes."""

    buffer: Buffer
    first: int
    end: int
    is_writable: bool


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self._places: dict[StorageWeakRef, list[_Place]] = {}
        self._draws: dict[tuple[torch.device, bytes], Buffer] = {}  # the states that random calls began with
        self._refusal: NotReplayableError | None = None

    def given(self, tensor: Tensor, *, is_writable: bool = False) -> Buffer:
        """Declares an input."""
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            self._refuse(f"it has a tensor of the class {type(tensor).__name__}")
        return self._add(tensor, is_writable)

    def view(self, tensor: Tensor) -> View:
        place = self._place(tensor) or self._refuse("it reads a tensor that is neither an argument nor its own")
        offset = tensor.storage_offset() - place.first // tensor.element_size() if tensor.numel() else 0
        return View(place.buffer, int(offset), tuple(tensor.shape), tensor.stride())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _NoHostReads(self._refuse), self:
            yield
        if self._refusal:  # the model has caught it
            raise self._refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # it gets here whole under inference mode
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func is _aten.lift_fresh.default:  # `torch.tensor` has made it from numbers
            constant = Buffer.like(args[0].clone(), is_constant=True)
            self.calls.append(Call(_aten.clone.default, [constant.whole()], {}, [self._add(args[0], True)]))
            return args[0]
        named = dict(zip(_names(func), args, strict=False), **kwargs)
        self._check(func, named)
        written = [each for name in _written(func) for each in listed(named.get(name)) if each is not None]
        is_reshaping = torch.Tag.inplace_view in func.tags
        if not is_reshaping and not all(self._place(each, to_write=True) for each in written):
            self._refuse(f"it changes an argument or a weight in place ({func})")
        before, device = list(map(_extent, written)), _drawing_device(func, named)
        state = device and generators.state_of(device)
        returned = func(*args, **kwargs)
        if before != list(map(_extent, written)):
            self._refuse(f"it resizes a tensor ({func})")
        if not is_reshaping and (call := self._call(func, args, kwargs, returned)):
            draws = device and not torch.equal(state, generators.state_of(device))
            self.calls.append(self._as_draw(call, device, state) if draws else call)
        return returned

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any], returned: Any) -> Call | None:
        """None if it computes nothing."""
        if func.namespace == "tinsmith" and func.name().endswith("_close"):  # the garbage collector has freed a handle
            return None
        results = listed(returned)
        tensors = [each for each in results if isinstance(each, Tensor)]
        if results and not tensors and func.namespace != "tinsmith":  # ours return only what shapes decide
            if (args or kwargs) and not func.name().startswith(_ASK_OF_SHAPES):  # the others ask about the machine
                self._refuse(f"it reads a value on the host ({func})")
            return None
        sources = {_storage(each): each for value in (*args, *kwargs.values()) for each in _tensors(value)}
        if tensors and not _written(func) and all(_is_view_of(sources.get(_storage(each)), each) for each in tensors):
            return None
        call = Call(func, list(map(self._viewed, args)), {name: self._viewed(each) for name, each in kwargs.items()})
        for each in results:
            source = sources.get(_storage(each)) if isinstance(each, Tensor) else None
            is_new = isinstance(each, Tensor) and not _is_view_of(source, each)
            is_writable = source is None or self._place(source, to_write=True) is not None
            if is_new and source is not None:
                self.view(source).buffer.is_shared = True
            call.results.append(self._add(each, is_writable) if is_new else None)
        return call

    def _as_draw(self, call: Call, device: torch.device, state: Tensor) -> Call:
        key = (device, state.numpy().tobytes())
        if (earlier := self._draws.get(key)) is not None:
            return Call(generators.DrawAgain(call.op, device), [earlier.whole(), *call.args], call.kwargs, call.results)
        self._draws[key] = Buffer.like(state)
        return Call(generators.Draw(call.op, device), call.args, call.kwargs, [self._draws[key], *call.results])

    def _check(self, func: Any, named: dict[str, Any]) -> None:
        if func._schema.name in _INDEXING:
            if any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in named["indices"]):
                self._refuse(f"it indexes by a mask, so values decide a shape ({func})")
        elif torch.Tag.dynamic_output_shape in func.tags:
            self._refuse(f"values decide one of its shapes ({func})")
        if func.namespace.startswith(("c10d", "_c10d")):
            self._refuse(f"it talks to other processes ({func})")
        if named.get("generator") is not None:
            self._refuse("it has a generator of its own")

    def _viewed(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._viewed, value))
        return self.view(value) if isinstance(value, Tensor) else value

    def _add(self, tensor: Tensor, is_writable: bool) -> Buffer:
        self._check_plain(tensor)
        place = _Place(Buffer.like(tensor), *_bytes(tensor), is_writable)
        self._places.setdefault(_storage(tensor), []).append(place)
        return place.buffer

    def _place(self, tensor: Tensor, *, to_write: bool = False) -> _Place | None:
        self._check_plain(tensor)
        first, end = _bytes(tensor)
        for place in reversed(self._places.get(_storage(tensor), ())):
            is_within = first == end or (place.first <= first and end <= place.end)
            if is_within and place.buffer.dtype == tensor.dtype and (place.is_writable or not to_write):
                return place
        return None

    def _check_plain(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            self._refuse("it has a sparse, nested or conjugated tensor")

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = NotReplayableError(reason)
        raise self._refusal


class _NoHostReads(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # A generator's state is read by the recorder itself, whose own mode is then off.
        if func in _HOST_READS and torch._C._len_torch_dispatch_stack():
            self._refuse(f"it reads a value on the host ({func.__name__})")
        return func(*args, **(kwargs or {}))


@functools.cache
def _names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments]


@functools.cache
def _written(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_write]


@functools.cache
def _is_composite(op: Any) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has(_COMPOSITE) and not any(map(has, ("CPU", "CUDA", "MPS")))


def _drawing_device(op: Any, named: dict[str, Any]) -> Any:
    """Whose generator the call may draw from."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return None
    devices = (each.device for value in named.values() for each in _tensors(value))
    return named.get("device") or next(devices, generators.CPU)


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in (value if isinstance(value, list | tuple) else (value,)) if isinstance(each, Tensor)]


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _is_view_of(source: Tensor | None, tensor: Tensor) -> bool:
    """One of another dtype counts as a new tensor, since only a call can make it."""
    return source is not None and source.dtype == tensor.dtype


def _bytes(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset()) * tensor.element_size()
    return first, first + (last + 1 if tensor.numel() else 0) * tensor.element_size()


def _extent(tensor: Tensor) -> tuple[StorageWeakRef, int, int]:
    return _storage(tensor), tensor.untyped_storage().nbytes(), tensor.numel()
