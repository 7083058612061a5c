"""Private: weights quantized as int8 or NF4, and matmuls with them."""

from tinsmith.ops.quantization.format import SCHEMES, Packing, check_scheme
from tinsmith.ops.quantization.linear import multiply, quantized_linear
from tinsmith.ops.quantization.weights import pack, unpack

__all__ = ["SCHEMES", "Packing", "check_scheme", "multiply", "pack", "quantized_linear", "unpack"]
