// Puts a step's new values back into an int8 weight, with stochastic rounding. Each lane may have a block of its own.
//
// Rounding adds noise in proportion to the distance between levels. So a weight that trains has a ninth bit, which only
// its steps see: it is a quarter of a level below or above its code. These bits follow the quantized weight's bytes.
//
// Rounding onto another scale adds noise to a whole block, so a block keeps its scale until a weight outgrows it, and
// then takes one with room to spare. Likewise a group keeps its grid of scales until a block outgrows that.
#pragma once

#include "core/quantize.h"
#include "core/quantized_state.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kHeadroom = kPatternOctave / 16U;  // from 3% to 6%
TS_CONSTEXPR float kGreatestLevel = 127.25F;
TS_CONSTEXPR u32 kLargestWeightBits = 0x71800000U;  // 2^100; a weight goes no further

TS_FUNCTION F32 fine_level(U32 code, U32 bit) { return fused(to_float(code << 1 | bit), splat(0.5F), splat(-128.25F)); }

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

// The code, above its ninth bit. `level` is the old one if the scale has stayed, or else zero: a weight that has not
// moved then stays exactly.
TS_FUNCTION U32 moved_code(F32 weight, F32 level, F32 factor, F32 inverse_factor, U32 noise) {
  const F32 position = clamp_magnitude(fused(weight - level * factor, inverse_factor, level), splat(kGreatestLevel));
  return round_to_code<kInt8Bits + 1>(fused(position, splat(2.0F), splat(768.5F)), noise);
}

}  // namespace TS_LANES
}  // namespace tinsmith
