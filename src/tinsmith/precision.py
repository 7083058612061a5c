"""The dtype that a run trains in, and how bf16 stays usable on a device that only emulates its matmuls."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tinsmith import devices

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_IN_PLACE = (_aten.addmm_.default, _aten.baddbmm_.default)
_MATMULS = {
    *(form for each in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm) for form in (each.default, each.out)),
    *_IN_PLACE,
    _ATTENTION,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype
    fp32_matmuls: bool = False

    def computing(self) -> AbstractContextManager[Any]:
        """The context for forward and backward passes."""
        return _Fp32Matmuls() if self.fp32_matmuls else nullcontext()  # type: ignore[no-untyped-call]

    @property
    def name(self) -> str:
        """As the setting `dtype` spells it."""
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def __str__(self) -> str:
        remark = " (with matmuls in fp32: bf16 ones are slow here)" if self.fp32_matmuls else ""
        return f"{self.name}{remark} on {self.device} ({devices.device_name(self.device)})"


def choose_precision(device: torch.device, dtype_name: str) -> Precision:
    """`auto` is bf16 where that is fast. Asked for elsewhere, bf16 still halves the weights and the gradients."""
    fast = devices.has_fast_bf16(device)
    if dtype_name == "fp32" or (dtype_name == "auto" and not fast):
        return Precision(device, torch.float32)
    return Precision(device, torch.bfloat16, fp32_matmuls=not fast)


class _Fp32Matmuls(TorchDispatchMode):
    """Runs each bf16 matmul in fp32 and rounds its result, which is the sum that bf16 hardware forms too.

    This works below autograd, so what is saved for the backward pass stays bf16; autocast would save the wide copies.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func not in _MATMULS or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs or {}))
        result = func(*wide_args, **wide_kwargs)
        destination = args[0] if func in _IN_PLACE else (kwargs or {}).get("out")
        if destination is not None:
            return destination.copy_(result)
        if func is _ATTENTION:
            output, log_sum_exp = result  # the second is fp32 whatever the inputs are
            return output.bfloat16(), log_sum_exp
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)
