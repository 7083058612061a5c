// The scalars of the kernels on quantized weights. docs/quantization.md describes the format.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR u32 kWeightBlock = 64;  // weights that share a scale
TS_CONSTEXPR u32 kGroupBlocks = 32;  // blocks whose scales share a grid
TS_CONSTEXPR u32 kCodesOffset = 16;  // the header's bytes
TS_CONSTEXPR int kNf4Bits = 4;
TS_CONSTEXPR int kInt8Bits = 8;
// 2^120. A weight that is not smaller, or no number, makes its group's grid at least this, which marks it as unusable.
TS_CONSTEXPR u32 kUnquantizableBits = 0x7b800000U;

TS_CONSTEXPR u32 kDequantizeRuns = 4;  // that a GPU thread does
TS_CONSTEXPR u32 kMatmulRows = 2;      // that a SIMD group multiplies together
TS_CONSTEXPR u32 kMatmulSpan = 32;     // neighbours in a row that a thread multiplies at once

struct QuantizedLayout {
  u64 rows;
  u64 columns;
  u64 grids_offset;  // both in bytes
  u64 scales_offset;
};

struct QuantizeShared {
  QuantizedLayout shape;
  u64 first_block;  // that the values begin with; it begins a group
  u64 count;        // of the values
  u64 bits;
};

// A rectangle of the flattened weight, whose rows lie shape.columns apart. The output is contiguous.
struct DequantizeShared {
  QuantizedLayout shape;
  u64 first;
  u64 width;
  u64 in_step;  // whether every run of the output begins at a multiple of its length in the weight
};

struct DequantizeItem {
  RowSlice rows;
  u64 first_column;
  u32 columns;
  u32 runs;  // in each of its rows
};

struct QuantizedMatmulShared {
  QuantizedLayout shape;
  u32 tokens;
  u32 biased;
};

}  // namespace tinsmith
