// What every update rule does to one block, for a GPU thread and a CPU vector alike: scaling the gradient, the
// non-finite guard, and moving a weight with stochastic rounding.
//
// A `Block` is a back end's view of the elements. Its fields `weights`, `gradients`, `first` and `second` answer to
// get(field, k) and put(field, k, bits) for k below Block::kCount, and `header` holds the quantized state's header.
// Block::kLanes lanes share the block, in runs of Block::kRun neighbouring elements.
//
// A rule is an overload of apply_rule for its state's format: see core/adam.h and core/momentum.h.
#pragma once

#include "core/formats.h"
#include "core/noise.h"
#include "core/update_arguments.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR float kLargestGradient = 1152921504606846976.0F;  // 2^60, so that its square is finite
TS_CONSTEXPR u32 kAtLeastTwoBit = 0x40000000U;                 // set in every float that is >= 2, infinite or NaN

TS_FUNCTION F32 finite_or_zero(F32 value) { return as_float(as_bits(value) & ~non_finite_mask(value)); }

// Makes the gradients safe to square and returns the scale that is still to be applied to them. Ordinary gradients
// are below 2, which one OR per element shows, and need nothing done.
template <int WeightType, int GradientType, class Block>
TS_FUNCTION float read_gradients(TS_THREAD Block& block, TS_CONSTANT UpdateShared& shared, TS_THREAD F32* gradients,
                                 TS_THREAD bool& non_finite) {
  U32 seen = splat(0U);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    gradients[k] = widen<GradientType>(get(block.gradients, k));
    seen |= as_bits(gradients[k]);
  }
  if (!any_lane(seen & kAtLeastTwoBit) && shared.coupled_decay == 0.0F) return shared.gradient_scale;

  U32 faults = splat(0U);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    faults |= non_finite_mask(gradients[k]);
    const F32 decay = finite_or_zero(widen<WeightType>(get(block.weights, k))) * shared.coupled_decay;
    const F32 scaled = fused(finite_or_zero(gradients[k]), splat(shared.gradient_scale), decay);
    gradients[k] = clamp_magnitude(scaled, splat(kLargestGradient));
  }
  non_finite = non_finite || any_lane(faults);
  return 1.0F;
}

template <class Block>
TS_FUNCTION Noise element_noise(U32 counter, int k) {
  return sample_noise(counter + u32(k / Block::kRun * Block::kLanes * Block::kRun + k % Block::kRun) * kNoiseStride);
}

template <int WeightType, class Block>
TS_FUNCTION void move_weight(TS_THREAD Block& block, int k, F32 direction, U32 noise, float keep, float rate) {
  const F32 weight = fused(direction, splat(-rate), widen<WeightType>(get(block.weights, k)) * keep);
  put(block.weights, k, narrow<WeightType>(weight, noise));
}

}  // namespace TS_LANES
}  // namespace tinsmith
