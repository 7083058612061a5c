// The scalars of an optimizer's step, laid out alike on the host, on CUDA and on Metal.
#pragma once

#include "core/types.h"

namespace tinsmith {

// What the tensors of one batch have in common.
struct UpdateShared {
  float beta1;           // what the first moment keeps of itself
  float first_gain;      // and what it takes of the gradient
  float keep;            // 1 - lr * decoupled weight decay
  float coupled_decay;   // the L2 term
  float gradient_scale;  // clipping, loss scale and the sign of `maximize`
  // Adam's:
  float beta2;
  float second_gain;  // sqrt(1 - beta2)
  float epsilon;
  float ratio_limit;  // exact Adam keeps |m| <= ratio_limit * sqrt(v)
  // Lion's and SGD's:
  float carry;  // the moment's share of the direction
  float blend;  // the gradient's
  u32 flags;
  Layout weights;
  Layout gradients;
  Layout state;  // always contiguous
};

TS_CONSTEXPR u32 kSignedDirection = 1;
TS_CONSTEXPR u32 kStateless = 2;  // SGD without momentum, which takes the 32-bit kernel and touches no state

// One tensor, or a slice of one.
struct UpdateItem {
  u64 start;  // the slice's first element
  u64 count;  // the whole tensor's elements
  u32 noise_key;
  float rate;        // lr; for Adam, over 1 - beta1^step
  float correction;  // for Adam, 1 / sqrt(1 - beta2^step); otherwise what dampening leaves of the gradient
  u32 wide;          // which operands are contiguous and aligned for 16-byte access
};

TS_CONSTEXPR u32 kWideWeights = 1;
TS_CONSTEXPR u32 kWideGradients = 2;

// From one element's noise counter to the next one's: 2^32 over the golden ratio, made odd.
TS_CONSTEXPR u32 kNoiseStride = 0x9e3779b1U;

}  // namespace tinsmith
