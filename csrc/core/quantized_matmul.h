// The matmul of the few tokens of decoding, which reads its weight once and stores none of it dequantized:
//
//   output = input weight^T + bias + hidden lora_b^T
//
// `hidden` is core/lora_hidden.h's. The sum is in fp32 and is rounded once. The weights are not rounded.
#pragma once

#include "core/quantize.h"

namespace tinsmith {

TS_CONSTEXPR u32 kMostMatmulTokens = 16;

// Of gpu/kernels/quantized_fragments.h.
TS_CONSTEXPR u32 kFragmentTokens = 8;
TS_CONSTEXPR u32 kFragmentRows = 16;  // of the weight, that a group multiplies at a time

struct QuantizedMatmulShared {
  u32 tokens;
  u32 columns;
  u32 group_rows;  // of the weight, for each group; a multiple of kFragmentRows
  u32 padding;
};

// Layers that read one input share a launch, so all that is a layer's own is in its dispatches.
struct QuantizedMatmulItem {
  RowSlice rows;
  QuantizedLayout shape;
  u32 biased;
  u32 rank;  // zero without an adapter
  u32 lora_type;
  u32 lora_wide;  // whether the rows of hidden and lora_b are aligned for 16-byte access
};

}  // namespace tinsmith

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// All are contiguous, and have the input's type. But `hidden` is fp32, and `lora_b` may be. Those two and the bias may
// be empty.
struct QuantizedMatmulCall {
  Operand input{};
  QuantizedWeight weight{};
  Operand bias{};
  Operand hidden{};
  Operand lora_b{};
  Operand output{};
  u64 tokens = 0;
  u64 rank = 0;

  // An item is a row of the weight.
  [[nodiscard]] Work work() const { return {"quantized_matmul", weight.shape.rows, input.count}; }
};

}  // namespace tinsmith
#endif  // TS_HOST
