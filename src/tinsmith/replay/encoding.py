"""A recording as the words that csrc/replay/tape.h describes, with the quickest way to make each call."""

import enum
import struct
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tinsmith.replay.calls import Buffer, Call, View
from tinsmith.split_k import LONG_SUM

_Key = TypeVar("_Key", bound=Hashable)
_aten = torch.ops.aten
_Value = enum.IntEnum("_Value", "WORD VIEW TEXT DTYPE_OF DEVICE_OF STRIDED MEMORY_FORMAT PRESENT LIST", start=0)
_Kind = enum.IntEnum("_Kind", "DISPATCH DISPATCH_LIST DISPATCH_WORD ALLOCATE ADD ADDMM MM BMM PYTHON", start=0)
_DROPPED = -1
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_ALLOCATING = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_PRODUCTS: dict[Any, Any] = {
    **dict.fromkeys((_aten.mm.default, _aten.mm.out), _Kind.MM),
    **dict.fromkeys((_aten.bmm.default, _aten.bmm.out), _Kind.BMM),
    **dict.fromkeys((_aten.addmm.default, _aten.addmm.out, _aten.addmm_.default), _Kind.ADDMM),
}
_SUMS = {_aten.add.Tensor: 1, _aten.sub.Tensor: -1}


class _UnboxableError(Exception):
    """torch's stable interface cannot take this call."""


def simplified(call: Call) -> Call:
    """An allocation needs nothing of the tensor that it is modelled on."""
    if getattr(call.op, "overloadpacket", None) not in _ALLOCATING or call.kwargs.get("pin_memory"):
        return call
    (made,) = call.results
    assert made is not None
    options = {"dtype": made.dtype, "device": made.device}
    return Call(_aten.empty_strided.default, [list(made.sizes), list(made.strides)], options, [made])


class Encoding:
    def __init__(self, inputs: Sequence[Buffer], calls: Sequence[Call], outputs: Sequence[View]) -> None:
        self.texts: dict[str, int] = {"": 0}
        self._views: dict[View, int] = {}
        self._constants: dict[Buffer, int] = {}
        self._models: dict[tuple[torch.dtype, torch.device], Buffer] = {}
        ways = list(map(self._way, calls))
        self.python_calls = sum(kind is _Kind.PYTHON for kind, _ in ways)
        used = [[_number(self._views, view) for view in views] for views in (*map(Call.views, calls), outputs)]
        made = [buffer for call in calls for buffer in call.results if buffer is not None]
        for view in self._views:
            if view.buffer.constant is not None:
                _number(self._constants, view.buffer)
        for buffer in (*inputs, *self._constants, *made):
            self._model(buffer.dtype, buffer.device)
        places = {buffer: place for place, buffer in enumerate((*inputs, *self._constants, *made))}
        steps = []
        for call, (kind, arguments), views in zip(calls, ways, used, strict=False):
            schema = getattr(call.op, "_schema", None)
            names = [_number(self.texts, getattr(schema, part, "")) for part in ("name", "overload_name")]
            results = [_DROPPED if each is None else places[each] for each in call.results]
            is_product = kind in (_Kind.ADDMM, _Kind.MM, _Kind.BMM)
            results = [] if is_product and results == [_DROPPED] else results
            steps.append([kind, *names, *_joined(arguments), len(views), *views, len(results), *results])
        self.words = [
            len(inputs),
            *_joined(
                [self._model(each.dtype, each.device), each.dtype.itemsize, each.is_shared, *_layout(each)]
                for each in places
            ),
            *_joined([places[each.buffer], each.offset, *_layout(each)] for each in self._views),
            *_joined(steps),
            len(outputs),
            *used[-1],
        ]
        self.constants = [each.constant for each in self._constants]

    def _way(self, call: Call) -> tuple[_Kind, list[list[int]]]:
        if not isinstance(call.op, torch._ops.OpOverload):
            return _Kind.PYTHON, []
        if call.op is _aten.empty_strided.default and not call.kwargs.get("pin_memory"):
            return _Kind.ALLOCATE, []
        parameters = call.op._schema.arguments
        values = [
            *call.args,
            *(call.kwargs.get(each.name, each.default_value) for each in parameters[len(call.args) :]),
        ]
        try:
            return self._own_way(call, values) or (
                _dispatch_kind(call.op),
                [self._value(each.real_type, value, call) for each, value in zip(parameters, values, strict=True)],
            )
        except _UnboxableError:
            return _Kind.PYTHON, []

    def _own_way(self, call: Call, values: list[Any]) -> tuple[_Kind, list[list[int]]] | None:
        first = values[0] if values else None
        if type(first) is not View or not first.buffer.dtype.is_floating_point:
            return None
        if call.op in _SUMS:
            return _Kind.ADD, [*(self._tensor(each, call) for each in values[:2]), _real(_SUMS[call.op] * values[2])]
        kind = _PRODUCTS.get(call.op)
        if kind is None or values[kind is _Kind.ADDMM].sizes[-1] >= LONG_SUM:  # the dispatcher splits a long sum
            return None
        values = [*values, first] if call.op is _aten.addmm_.default else values
        return kind, [self._tensor(each, call) if type(each) is View else _real(each) for each in values]

    def _value(self, declared: Any, value: Any, call: Call) -> list[int]:
        match declared.kind(), value:
            case "OptionalType", None:
                return [_Value.WORD, 0, 0]
            case "OptionalType", _:
                return [_Value.PRESENT, 0, 1, *self._value(declared.getElementType(), value, call)]
            case "ListType", list():
                return [_Value.LIST, 0, *_joined(self._value(declared.getElementType(), each, call) for each in value)]
            case "TensorType", _:
                return self._tensor(value, call)
            case "IntType" | "SymIntType" | "BoolType", int():
                return [_Value.WORD, int(value), 0]
            case "FloatType", _:
                return _real(value)
            case "StringType", str():
                return [_Value.TEXT, _number(self.texts, value), 0]
            case "ScalarTypeType", torch.dtype():
                return [_Value.DTYPE_OF, self._model(value, torch.device("cpu")), 0]
            case "DeviceObjType", torch.device():
                return [_Value.DEVICE_OF, self._model(torch.uint8, value), 0]
            case "LayoutType", torch.strided:
                return [_Value.STRIDED, 0, 0]
            case "MemoryFormatType", torch.memory_format():
                return [_Value.MEMORY_FORMAT, _MEMORY_FORMATS.index(value), 0]
        raise _UnboxableError

    def _tensor(self, value: Any, call: Call) -> list[int]:
        view = value if type(value) is View else Buffer.like(_as_tensor(value, call), is_constant=True).whole()
        return [_Value.VIEW, _number(self._views, view), 0]

    def _model(self, dtype: torch.dtype, device: torch.device) -> int:
        """An empty constant, from which C++ reads torch's numbers for both."""
        if (dtype, device) not in self._models:
            self._models[dtype, device] = Buffer.like(torch.empty(0, dtype=dtype, device=device), is_constant=True)
        return _number(self._constants, self._models[dtype, device])


def _as_tensor(number: Any, call: Call) -> Tensor:
    """For the 2 of `x * 2`. A tensor of no axes acts the same, if `x` has axes and a dtype of the number's kind."""
    others = list(call.views())
    if type(number) not in (int, float) or len(others) != 1 or not others[0].sizes:
        raise _UnboxableError
    like = others[0].buffer
    if like.dtype == torch.bool or (type(number) is float and not like.dtype.is_floating_point):
        raise _UnboxableError
    real = torch.float32 if like.device.type == "mps" else torch.float64
    return torch.tensor(number, dtype=real if type(number) is float else torch.int64, device="cpu")


def _dispatch_kind(op: Any) -> _Kind:
    """The stable dispatcher mixes up results of different types."""
    returns = [str(each.real_type) for each in op._schema.returns]
    if set(returns) <= {"Tensor"}:
        return _Kind.DISPATCH
    if returns not in (["List[Tensor]"], ["int"]):
        raise _UnboxableError
    return _Kind.DISPATCH_WORD if returns == ["int"] else _Kind.DISPATCH_LIST


def _real(value: Any) -> list[int]:
    if not isinstance(value, int | float):
        raise _UnboxableError
    return [_Value.WORD, *struct.unpack("q", struct.pack("d", value)), 0]


def _layout(each: Buffer | View) -> list[int]:
    return [len(each.sizes), *each.sizes, len(each.strides), *each.strides]


def _joined(items: Iterable[list[int]]) -> list[int]:
    parts = list(items)
    return [len(parts), *(word for part in parts for word in part)]


def _number(numbers: dict[_Key, int], key: _Key) -> int:
    return numbers.setdefault(key, len(numbers))
