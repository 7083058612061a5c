// Puts a step's new values back into an int8 weight, with stochastic rounding. Each lane may have a block of its own.
//
// Rounding onto another scale adds noise to a whole block, so a block keeps its scale until a weight outgrows it, and
// then takes one with room to spare. Likewise a group keeps its grid of scales until a block outgrows that.
#pragma once

#include "core/quantize.h"
#include "core/quantized_state.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kHeadroom = kPatternOctave / 8U;  // from 6% to 12%
TS_CONSTEXPR float kGreatestLevel = 127.0F;
TS_CONSTEXPR u32 kLargestWeightBits = 0x71800000U;  // 2^100; a weight goes no further

TS_FUNCTION U32 peak_pattern(F32 greatest) {
  return (min_signed(as_bits(greatest), splat(kLargestWeightBits)) + kGapMask) >> kGapBits;
}

// The block's peak if it has outgrown its scale, or else zero.
TS_FUNCTION U32 outgrown_peak(F32 greatest, F32 factor) {
  const U32 limit = as_bits(factor * kGreatestLevel) & kMagnitudeMask;
  return as_bits(greatest) > limit ? peak_pattern(greatest) : splat(0U);
}

// From the extremes over the group's blocks, of `peak_unless_zero` and of `outgrown_peak`.
TS_FUNCTION U32 next_grid(U32 grid, U32 least_peak, U32 greatest_outgrown) {
  if (!any_lane(greatest_outgrown > (grid >> kGapBits) ? splat(1U) : splat(0U))) return grid;
  return grid_between(least_peak + kHeadroom, greatest_outgrown + kHeadroom);
}

TS_FUNCTION U32 roomy_scale(U32 grid, F32 greatest) { return step_to(grid, peak_pattern(greatest) + kHeadroom); }

// `level` is the old one if the scale has stayed, or else zero. A weight that has not moved then keeps its code
// exactly.
TS_FUNCTION U32 moved_code(F32 weight, F32 level, F32 factor, F32 inverse_factor, U32 noise) {
  const F32 position = clamp_magnitude(fused(weight - level * factor, inverse_factor, level), splat(kGreatestLevel));
  return round_to_code<kInt8Bits>(position + 384.0F, noise);
}

}  // namespace TS_LANES
}  // namespace tinsmith
