"""Watches torch's Python functions: they say which device was meant, and some are judged whole."""

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tinsmith.audit import attention, rules, sites
from tinsmith.audit.placement import Place, device_type, tensors_in
from tinsmith.audit.recorder import Call, Recorder
from tinsmith.audit.report import Problem

_ATTENTION = "scaled_dot_product_attention"
# torch turns a mode off inside a function that it has handled. These run calls that we must see: attention, and in
# the backward pass checkpointed layers, hooks and custom functions.
_ENTERED = (
    torch.Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    torch.nn.functional.multi_head_attention_forward,
)
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_DEVICE_PROPERTIES = ("device", "is_mps", "is_cpu")
_TAKE_NO_TENSOR_TO_A_DEVICE = ("_parse_to", "device")
_BUILDERS = ("tensor", "as_tensor", "asarray")
_NUMPY = Problem("missing-op", "NumPy cannot read an MPS tensor.", "Call `.cpu()` first.")


class CallMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._recorder.ended.is_set():
            return func(*args, **kwargs)
        name = _name(func)
        if name == "__get__":
            return self._property(func, args)
        if name in _TAKE_NO_TENSOR_TO_A_DEVICE or name == "__set__":
            return func(*args, **kwargs)
        if func in _ENTERED and not any(map(_overrides, types)):
            with self:
                return _without_override_checks(func)(*args, **kwargs)

        recorder = self._recorder
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in(*args, *kwargs.values()))
            target, args, kwargs = self._redirect(func, name, args, kwargs)
            place = target or recorder.placement.of_call(inputs)
            judged = place is not None and place.judged
            problems = self._problems_before(name, place, inputs, args, kwargs) if judged else []
        if place is not None:
            recorder.record(name, problems, place)
        if target is Place.MPS:
            recorder.report._script_names_mps = True

        outer = recorder.call
        call = recorder.call = Call(place, recorder.muted or name == _ATTENTION or bool(problems), [])
        result = None
        try:
            result = func(*args, **kwargs)
            if target is not None and isinstance(result, torch.Tensor):
                result = self._arrive(result, inputs, target, stays_if_there="out" in kwargs)
        finally:
            recorder.call = outer
            with torch._C.DisableTorchFunction():
                if call.wide_ops and not _only_scratch_is_wide(name, [*tensors_in(inputs, result)]):
                    for wide_op in call.wide_ops:
                        recorder.record(*wide_op)
        if isinstance(result, torch.Tensor | tuple):
            with torch._C.DisableTorchFunction():
                self._judge_result(name, target, inputs, result, (*args, *kwargs.values()))
        return result

    def _redirect(
        self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Place | None, Sequence[Any], dict[str, Any]]:
        """The place that the call names for its result, and its arguments with the CPU in place of MPS."""
        placement = self._recorder.placement
        if name == "cpu":
            return Place.HOST, args, kwargs
        if name in ("to", "type_as") and len(args) > 1:
            if isinstance(args[1], torch.Tensor):
                return max(placement.of(args[1]), Place.UNPLACED), args, kwargs
            if (target := placement.named_by(args[1])) is not None:
                return target, (args[0], "cpu", *args[2:]), kwargs
        device = kwargs.get("device")
        if device is None and device_type(_device.CURRENT_DEVICE) == "mps" and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        target = placement.named_by(device)
        return target, args, kwargs if target is None else {**kwargs, "device": torch.device("cpu")}

    def _arrive(
        self, result: torch.Tensor, inputs: list[torch.Tensor], target: Place, *, stays_if_there: bool
    ) -> torch.Tensor:
        """A move between the host and MPS makes a copy, where the CPU alone would hand back the same tensor."""
        placement = self._recorder.placement
        if not stays_if_there and any(result is tensor for tensor in inputs[:1]):
            with torch._C.DisableTorchFunction():
                source = placement.of(result)
            if source is not target and {source, target} & {Place.HOST, Place.MPS}:
                self._recorder.call = Call(target, True, [])
                result = result.clone()
        with torch._C.DisableTorchFunction():
            placement.mark(result, target)
        return result

    def _problems_before(
        self, name: str, place: Place | None, inputs: list[torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[Problem]:
        if name == _ATTENTION and len(inputs) >= 3:
            self._recorder.report._op_counts[place is Place.UNPLACED] += 1
            # Tinsmith hands attention to torch on the CPU, but on MPS only where no scores are stored.
            return [] if sites.caller() is sites.Owner.TINSMITH else list(attention.problems(*args, **kwargs))
        if name in ("numpy", "__array__") and place is Place.MPS and not kwargs.get("force"):
            return [_NUMPY]
        return list(rules.mixed_call(name, inputs))

    def _judge_result(
        self, name: str, target: Place | None, inputs: list[torch.Tensor], result: object, arguments: Sequence[Any]
    ) -> None:
        outputs = list(itertools.islice(tensors_in(result), 1))
        place = self._recorder.placement.of_call(outputs)
        if place is None or not place.judged:
            return
        problems: list[Problem] = []
        # A tensor that is built from Python's data, or only moved, reaches no op that would show its dtype.
        built = name in _BUILDERS and any(isinstance(each, torch.dtype) for each in arguments)
        if built or (target is not None and name in ("to", *_BUILDERS)):
            problems += rules.missing_dtype(outputs)
        # A result of another dtype means that the operands were promoted before the kernel saw them.
        if inputs and inputs[0].dtype == outputs[0].dtype:
            variants = [each for each in arguments if isinstance(each, str)]
            problems += rules.refused_dtype(name.removesuffix("_"), variants, inputs[0].dtype)
        self._recorder.record(name, problems, place)

    def _property(self, getter: Any, args: Sequence[Any]) -> Any:
        value = getter(*args)
        name = getattr(getter.__self__, "__name__", None)
        if name not in _DEVICE_PROPERTIES:
            return value
        with torch._C.DisableTorchFunction():
            if not args[0].is_cpu:
                return value
            place = self._recorder.placement.of(args[0])
        # The user's code and its libraries take their MPS branches. torch and Tinsmith would call into Metal.
        if place is Place.MPS and sites.caller() in (sites.Owner.USER, sites.Owner.LIBRARY):
            return torch.device("mps", 0) if name == "device" else name == "is_mps"
        return self._recorder.placement.device(place) if name == "device" else value


def _name(func: Any) -> str:
    """A custom op keeps its namespace, so that no rule takes it for torch's function of the same name."""
    name = getattr(func, "__name__", "").partition(".")[0]
    module = getattr(func, "__module__", None) or ""
    custom = module.startswith("torch._ops.") and module != "torch._ops.aten"
    return f"{module.removeprefix('torch._ops.')}::{name}" if custom else name


def _only_scratch_is_wide(name: str, tensors: list[torch.Tensor]) -> bool:
    # A builder copies its data on the host, and `_judge_result` has the last word. A custom op has no MPS branch.
    return name in _BUILDERS or ("::" not in name and not any(rules.missing_dtype(tensors)))


def _overrides(kind: type) -> bool:
    return kind not in (torch.Tensor, torch.nn.Parameter)


@functools.cache
def _without_override_checks(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body rather than handing itself to the mode again."""
    names = {**function.__globals__, **dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)}
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
