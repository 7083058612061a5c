// One call of a cross-entropy over a chunk of logits. Host only.
#pragma once

#include "core/cross_entropy_arguments.h"
#include "core/operand.h"

namespace tinsmith {

// All tensors are contiguous. `backward` overwrites each row of logits with the gradient of its loss with respect to
// the scaled logits, times the row's grad_losses. A target outside the vocabulary, unless ignored, has a NaN loss.
struct CrossEntropyCall {
  Operand logits{};  // [rows, vocab_size]
  Operand bias{};    // fp32 [vocab_size]; may be absent
  void* targets = nullptr;
  void* grad_losses = nullptr;  // fp32, like the losses
  void* losses = nullptr;
  u64 rows = 0;
  CrossEntropyShared shared{};
};

inline void set_logit_options(CrossEntropyShared& shared, double scale, double cap) {
  shared.scale = static_cast<float>(scale);
  shared.cap = static_cast<float>(cap);
  shared.inverse_cap = cap > 0 ? static_cast<float>(1 / cap) : 0.0F;
}

}  // namespace tinsmith
