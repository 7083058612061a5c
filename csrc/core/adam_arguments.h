// The scalars of an Adam step, laid out alike on the host, on CUDA and on Metal.
#pragma once

#include "core/types.h"

namespace tinsmith {

// What the tensors of one batch have in common.
struct AdamShared {
  float beta1;
  float beta2;
  float first_gain;   // 1 - beta1
  float second_gain;  // sqrt(1 - beta2)
  float epsilon;
  float keep;            // 1 - lr * decoupled weight decay
  float coupled_decay;   // Adam's L2 term
  float gradient_scale;  // clipping, loss scale and the sign of `maximize`
  float ratio_limit;     // exact Adam keeps |m| <= ratio_limit * sqrt(v)
  u32 padding;
  Layout weights;
  Layout gradients;
  Layout state;  // always contiguous
};

// One tensor, or a slice of one.
struct AdamItem {
  u64 start;  // the slice's first element
  u64 count;  // the whole tensor's elements
  u32 noise_key;
  float rate;             // lr / (1 - beta1^step)
  float root_correction;  // 1 / sqrt(1 - beta2^step)
  u32 wide;               // which operands are contiguous and aligned for 16-byte access
};

// From one element's noise counter to the next one's: 2^32 over the golden ratio, made odd.
TS_CONSTEXPR u32 kNoiseStride = 0x9e3779b1U;

TS_CONSTEXPR u32 kWideWeights = 1;
TS_CONSTEXPR u32 kWideGradients = 2;

}  // namespace tinsmith
