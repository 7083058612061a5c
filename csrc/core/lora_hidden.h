// The first half of a LoRA adapter, for the few tokens of decoding. core/quantized_matmul.h adds the second.
//
//   hidden = scale input lora_a^T
#pragma once

#include "core/rows.h"

namespace tinsmith {

struct LoraHiddenShared {
  u32 width;
  float scale;
};

// Adapters that read one input share a launch.
struct LoraHiddenItem {
  RowSlice elements;  // of `hidden`
  u32 rank;
  u32 padding;
};

}  // namespace tinsmith

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// All are contiguous. `hidden` is fp32, and `lora_a` is that or of the input's type.
struct LoraHiddenCall {
  Operand input{};
  Operand lora_a{};
  Operand hidden{};
  LoraHiddenShared shared{};
  u32 rank = 0;

  // An item is an element of `hidden`.
  [[nodiscard]] Work work() const { return {"lora_hidden", hidden.count, shared.width}; }
};

}  // namespace tinsmith
#endif  // TS_HOST
