"""Private: weights quantized as int8 or NF4, and matmuls with them."""

from tinsmith.ops.quantization.format import SCHEMES, QuantizedLayout, check_scheme
from tinsmith.ops.quantization.linear import quantized_linear, quantized_matmul
from tinsmith.ops.quantization.weights import dequantize_weight, quantize_weight

__all__ = [
    "SCHEMES",
    "QuantizedLayout",
    "check_scheme",
    "dequantize_weight",
    "quantize_weight",
    "quantized_linear",
    "quantized_matmul",
]
