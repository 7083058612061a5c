"""Watches the ops that reach the dispatcher's back ends: after autocast and composites, backward included."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from tinsmith import split_k
from tinsmith.audit import kernels, rules
from tinsmith.audit.placement import Place, tensors_in
from tinsmith.audit.recorder import Recorder

# These only read a tensor out. With float64 data from NumPy or a file, that is how a script gets rid of it.
_CONVERSIONS = ("_to_copy", "copy", "_local_scalar_dense")
# These run where their first operand is: the indices may stay on the CPU.
_INDEXING = ("index", "index_put", "_index_put_impl")
# Not marked as views, but they compute nothing either.
_ALIASING = ("set", "_unsafe_view")
# Tinsmith's ops have Metal kernels, which a Linux build does not register. They slice large tensors themselves.
_OWN_NAMESPACE = "tinsmith"


class OpMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._recorder.ended.is_set():
            return func(*args, **kwargs)
        if any(map(is_traceable_wrapper_subclass_type, types)):
            # The subclass turns this into ops on plain tensors, which come back here.
            return NotImplemented
        with torch._C.DisableTorchFunction():
            if not isinstance(func, OpOverload) or not kernels.is_known(func.name()):
                return func(*args, **kwargs)
            key = _composite_to_enter(func)
            if key is None:
                return self._run(func, args, kwargs)
            with self:
                return func._op_dk(key, *args, **kwargs)

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        name = _short_name(func)
        inputs = list(tensors_in(*args, *kwargs.values()))
        origin = recorder.backward_origin()
        place = recorder.placement.of_call(inputs[:1] if name in _INDEXING else inputs)
        if name == "copy" and recorder.placement.of(inputs[0]) is Place.HOST:
            place = Place.HOST
        if place is None or (place is Place.SCALAR and name == "lift_fresh"):
            place = (recorder.call.place if recorder.call else None) or (origin.place if origin else None)
        recorder.note_new_nodes(place or Place.UNPLACED)
        if split_k.is_enabled and func in split_k.SPLITS and place is not None and place.judged:
            # MPS would run the pieces, so it is they that are judged.
            with self:
                if (result := split_k.SPLITS[func](*args, **kwargs)) is not None:
                    return result

        outputs: list[torch.Tensor] = []
        try:
            result = func(*args, **kwargs)
            outputs = list(tensors_in(result))
            return result
        finally:
            # An op that the CPU refuses is judged too: MPS may answer the same mistake by aborting the process.
            if any(tensor.is_meta for tensor in outputs):
                place = Place.HOST
            elif place is None or place is Place.SCALAR:
                place = Place.UNPLACED if any(tensor.dim() for tensor in outputs) else Place.SCALAR
            # Writing host data into a tensor does not move that tensor to the host.
            if place.judged or (_computes(func) and not func._schema.is_mutable):
                for tensor in outputs:
                    recorder.placement.mark(tensor, place)
            if place.judged and (inputs or outputs) and not (recorder.muted or (origin and origin.muted)):
                recorder.report._op_counts[place is Place.UNPLACED] += 1
                if func.namespace != _OWN_NAMESPACE:
                    self._judge(func, args, inputs, outputs, place)

    def _judge(
        self, func: Any, args: Sequence[Any], inputs: list[torch.Tensor], outputs: list[torch.Tensor], place: Place
    ) -> None:
        name = _short_name(func)
        problems = list(rules.missing_kernel(func.name(), inputs))
        if _computes(func):
            held = self._held(outputs if name in _CONVERSIONS else [*outputs, *inputs])
            self._recorder.record_missing_dtypes(func._schema.name, rules.missing_dtype(held), place)
            problems += rules.too_large(held)
            problems += rules.long_product(name, inputs)
            problems += rules.float8_arithmetic(name, func.tags, inputs)
            problems += rules.mixed_op(name, inputs)
            problems += rules.complex_op(name, inputs)
            problems += rules.uneven_pooling(name, args)
        self._recorder.record(func._schema.name, problems, place)

    def _held(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those that MPS would hold: neither scalars that it reads from the CPU, nor empty placeholders."""
        placement = self._recorder.placement
        return [tensor for tensor in tensors if (tensor.numel() if tensor.dim() else placement.of(tensor).judged)]


def _short_name(func: Any) -> str:
    return str(func._schema.name).removeprefix("aten::").removesuffix("_")


def _computes(func: Any) -> bool:
    return not (func.is_view or _short_name(func) in _ALIASING or torch.Tag.inplace_view in func.tags)


def _composite_to_enter(func: Any) -> DispatchKey | None:
    """The kernel to run with the mode still on, for an op that MPS would run as other ops."""
    name = func.name()
    if func.namespace == _OWN_NAMESPACE or kernels.has_registered(name, "CPU") or kernels.has_registered(name, "MPS"):
        return None
    # Autograd takes these apart before they get here, except under inference mode.
    if kernels.has_registered(name, "CompositeImplicitAutograd"):
        return DispatchKey.CompositeImplicitAutograd
    # aten's own explicit composites choose CPU-only kernels inside, as convolution does.
    if func.namespace != "aten" and kernels.has_registered(name, "CompositeExplicitAutograd"):
        return DispatchKey.CompositeExplicitAutograd
    return None
