"""What a tape depends on besides its function and the values of its inputs, and whether a replay was right."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tinsmith.backends import current_backend
from tinsmith.errors import KernelUnavailableError
from tinsmith.native import library
from tinsmith.native.routing import has_kernels
from tinsmith.replay.calls import NotReplayableError

_C = torch._C
_PLAIN = {Tensor, torch.nn.Parameter}
# Some of a GPU's kernels add in any order, so two eager passes may differ too.
_MOST_GPU_ERROR = 0.01


def check_unwatched() -> None:
    if _C._len_torch_dispatch_stack() or _C._len_torch_function_stack():
        raise NotReplayableError("a mode of torch watches each of its calls")
    is_transformed = _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if is_transformed or _C._is_tracing() or _C.is_anomaly_enabled():
        raise NotReplayableError("torch is tracing or transforming it")


def conditions(tensors: Sequence[Tensor]) -> Hashable:
    """Of a pass on these inputs, at this moment."""
    check_unwatched()
    if others := set(map(type, tensors)) - _PLAIN:
        raise NotReplayableError(f"it has a tensor of the class {others.pop().__name__}")
    device = tensors[0].device
    if not has_kernels(device):
        raise NotReplayableError(f"it is on the device {device.type}")
    try:
        layouts = library.ops()._fingerprint.default(tensors)
    except KernelUnavailableError as error:
        raise NotReplayableError(str(error)) from None
    except RuntimeError:
        raise NotReplayableError("it has a sparse, nested or conjugated tensor") from None
    return (
        layouts,
        current_backend(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        _C._get_deterministic_algorithms(),
        torch.nn.functional.scaled_dot_product_attention,
        _C._get_flash_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        device.type == "cuda" and _cuda_settings(),
    )


def _cuda_settings() -> Hashable:
    return (
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
    )


def check_replay(replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    if len(replayed) != len(eager) or not all(map(_agree, replayed, eager)):
        raise NotReplayableError("a replay of it gave other results than the eager pass")


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    if (replayed.shape, replayed.dtype) != (eager.shape, eager.dtype):
        return False
    if not eager.is_floating_point():
        return torch.equal(replayed, eager)
    if torch.equal(replayed, eager):
        return True
    replayed, eager = replayed.detach().nan_to_num(0, 0, 0), eager.detach().nan_to_num(0, 0, 0)
    if eager.is_cpu:
        return torch.equal(replayed, eager)
    return bool((replayed - eager).norm(dtype=torch.float32) <= _MOST_GPU_ERROR * eager.norm(dtype=torch.float32))
