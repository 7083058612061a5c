// The calls of the kernels on quantized weights. Host only.
#pragma once

#include "core/operand.h"
#include "core/quantize_arguments.h"

namespace tinsmith {

struct QuantizedWeight {
  void* handle = nullptr;
  int bits = 0;
  QuantizedLayout shape{};

  [[nodiscard]] u64 count() const { return shape.rows * shape.columns; }
  [[nodiscard]] u64 bytes() const { return shape.scales_offset + divide_up(count(), kWeightBlock); }
};

// Without its handle.
inline QuantizedWeight quantized_weight(int bits, u64 rows, u64 columns) {
  const u64 blocks = divide_up(rows * columns, kWeightBlock);
  const u64 grids = kCodesOffset + blocks * (kWeightBlock / 8) * static_cast<u64>(bits);
  return {.bits = bits, .shape = {rows, columns, grids, grids + divide_up(blocks, kGroupBlocks) * sizeof(u32)}};
}

// The values are a stretch of the flattened weight. They end with a group, or with the weight.
struct QuantizeCall {
  Operand values{};
  QuantizedWeight weight{};
  u64 first_group = 0;
};

// The output gets `rows` stretches of `width` weights, which begin at `first` and then a row of the weight apart.
struct DequantizeCall {
  QuantizedWeight weight{};
  Operand output{};
  u64 first = 0;
  u64 rows = 0;
  u64 width = 0;
};

// Whole rows become one long one, so that any width gets whole vectors.
inline DequantizeCall dequantize_call(const QuantizedWeight& weight, const Operand& output, u64 row, u64 column,
                                      u64 width) {
  const u64 first = row * weight.shape.columns + column;
  if (width == weight.shape.columns || width == 0) return {weight, output, first, 1, output.count};
  return {weight, output, first, output.count / width, width};
}

// output = input weight^T + bias, for contiguous rows of one type. The bias may be empty.
struct QuantizedMatmulCall {
  Operand input{};
  QuantizedWeight weight{};
  Operand bias{};
  Operand output{};
  u64 tokens = 0;
};

}  // namespace tinsmith
