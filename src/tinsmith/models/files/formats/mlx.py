"""MLX's quantized weights: affine codes of any width, and mxfp4, nvfp4 and mxfp8. Groups lie along the last axis."""

from typing import Any

import torch
from torch import Tensor

from tinsmith.models.files.formats.codes import damaged, decoded_rows, fp4_values, fp8_values, take, unpacked
from tinsmith.models.files.stored_tensor import StoredTensor, Tensors
from tinsmith.models.files.tensor_files import FLOATS

BITS = range(1, 9)
MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")
_WORD_BITS = 32
# By the bits that a group's codes take: the weights in the group, and the type of its scale.
_FLOAT_GROUPS = {64: (16, torch.float8_e4m3fn), 128: (32, torch.float8_e8m0fnu), 256: (32, torch.float8_e8m0fnu)}
_LARGEST_NVFP4 = 6 * 448  # of a code times its scale, which a tensor's global scale stands for


def decode(tensors: Tensors, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    """Replaces each layer's weight, scales and biases with its weight. `settings` is config.json's `quantization`.

    Affine weights get the dtype of their scales, and the others `dtype`.
    """
    for layer in [key.removesuffix(".scales") for key in tensors if key.endswith(".scales")]:
        codes = take(tensors, key := f"{layer}.weight", [torch.uint32])
        scales = take(tensors, f"{layer}.scales", (*FLOATS.values(), torch.uint8))
        fits = len(codes.shape) > 1 and codes.shape[:-1] == scales.shape[:-1] and scales.shape[-1]
        if not fits or codes.shape[-1] * _WORD_BITS % scales.shape[-1]:
            raise damaged(key, f"has the shape {list(codes.shape)}, and scales of the shape {list(scales.shape)}")
        if scales.dtype == torch.uint8:
            overall = f"{layer}.global_scale"
            peaks = take(tensors, overall, shape=codes.shape[:1]) if overall in tensors else None
            tensors[key] = _floats(key, codes, scales, peaks, dtype)
        else:
            own = settings[layer] if isinstance(settings.get(layer), dict) else {}
            biases = take(tensors, f"{layer}.biases", shape=scales.shape)
            tensors[key] = _affine(key, codes, scales, biases, (settings | own).get("group_size"))


def _group_bits(codes: StoredTensor, scales: StoredTensor) -> int:
    return codes.shape[-1] * _WORD_BITS // scales.shape[-1]


def _affine(key: str, codes: StoredTensor, scales: StoredTensor, biases: StoredTensor, group: Any) -> StoredTensor:
    """The width follows from the shapes, since config.json does not name every layer that has another."""
    bits, rest = divmod(_group_bits(codes, scales), group) if isinstance(group, int) and group > 0 else (0, 0)
    if rest or bits not in BITS:
        raise damaged(key, f"does not have groups of {group}, as config.json says")

    def values(codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
        # MLX rounds the product and the sum to the scales' dtype, each in turn.
        groups = unpacked(codes, bits).view(-1, group).to(scales.dtype)
        return groups.mul_(scales.view(-1, 1)).add_(biases.view(-1, 1))

    shape = (*scales.shape[:-1], scales.shape[-1] * group)
    return decoded_rows(key, shape, scales.dtype, values, codes, scales, biases)


def _floats(
    key: str, codes: StoredTensor, scales: StoredTensor, peaks: StoredTensor | None, dtype: torch.dtype
) -> StoredTensor:
    """`peaks` is nvfp4's global scale for each expert."""
    if (size := _group_bits(codes, scales)) not in _FLOAT_GROUPS:
        raise damaged(key, "has the groups of neither mxfp4, nvfp4 nor mxfp8")
    group, scale_kind = _FLOAT_GROUPS[size]

    def values(codes: Tensor, scales: Tensor, peaks: Tensor | None = None) -> Tensor:
        packed, own = codes.view(torch.uint8), fp8_values(scales, scale_kind).flatten(1)
        numbers = fp4_values(packed) if size // group == 4 else fp8_values(packed, torch.float8_e4m3fn)
        if peaks is not None:
            own *= peaks.view(-1, 1) / _LARGEST_NVFP4
        return numbers.view(-1, group).mul_(own.view(-1, 1))

    shape = (*scales.shape[:-1], scales.shape[-1] * group)
    return decoded_rows(key, shape, dtype, values, codes, scales, *filter(None, [peaks]))
