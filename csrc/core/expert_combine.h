// Combines the experts' outputs: y[token] = the sum over its choices of weight[token][choice] rows[token][choice].
#pragma once

#include "core/rows.h"

namespace tinsmith {

struct ExpertCombineShared {
  u32 width;
  u32 choices;
  u32 weighted;  // else each weight is one: that sum is the gradient of handing a token to its experts
  u32 padding;
};

}  // namespace tinsmith

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// All tensors are contiguous. A call with gradients is a backward pass.
struct ExpertCombineCall {
  Operand rows{};      // [tokens, choices, width]
  Operand weights{};   // [tokens, choices], of the rows' type or fp32
  Operand combined{};  // [tokens, width]: the output, or its gradient
  Operand grad_rows{};
  Operand grad_weights{};
  u64 tokens = 0;
  ExpertCombineShared shared{};

  // An item is a token.
  [[nodiscard]] Work work() const {
    return {grad_rows.count != 0 ? "expert_combine_backward" : "expert_combine", tokens,
            u64{shared.choices} * shared.width};
  }
};

}  // namespace tinsmith
#endif  // TS_HOST
