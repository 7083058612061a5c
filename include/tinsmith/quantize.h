// Weights quantized as blockwise int8 or NF4, and matmuls with them.
//
// The bytes describe themselves, and are those that Python's tinsmith.quantize makes on any device; see
// docs/quantization.md. They may lie at any address. Spans are row-major. Every function throws std::invalid_argument,
// before writing anything, on sizes or types that do not match and on bytes that are damaged or of a newer format.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "tinsmith/ops.h"

namespace tinsmith {

enum class Scheme { kInt8, kNf4 };  // 8.14 and 4.14 bits a weight

struct QuantizedShape {
  Scheme scheme;
  std::size_t rows;
  std::size_t columns;
};

// It also throws if a weight is NaN, infinite, or beyond 1e36.
std::vector<std::byte> quantize(Input weight, const QuantizedShape& shape, const ParallelFor& parallel_for = threads());

QuantizedShape quantized_shape(std::span<const std::byte> quantized);

// As many whole rows as `rows` holds. To train, pass such tiles to your BLAS.
void dequantize(std::span<const std::byte> quantized, Output rows, std::size_t first_row = 0,
                const ParallelFor& parallel_for = threads());

// y = x weight^T, summed in fp32 without dequantizing the weight to memory. That is the quick way for a few rows of x,
// as in decoding. y has x's type, and does not overlap it.
void quantized_linear(Input x, std::span<const std::byte> quantized, Output y,
                      const ParallelFor& parallel_for = threads());

}  // namespace tinsmith
