// Conversions between fp32 and the stored number formats, by bits, so that every back end agrees exactly.
#pragma once

#include "core/types.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kMagnitudeMask = 0x7fffffffU;
TS_CONSTEXPR u32 kInfinityBits = 0x7f800000U;
TS_CONSTEXPR int kMantissaBits = 23;

TS_CONSTEXPR u32 kHalfSign = 0x8000U;
TS_CONSTEXPR u32 kHalfInfinity = 0x7c00U;
TS_CONSTEXPR u32 kHalfQuietNan = 0x7e00U;
TS_CONSTEXPR u32 kHalfLargest = 0x7bffU;
TS_CONSTEXPR u32 kHalfImplicitOne = 0x0400U;
TS_CONSTEXPR int kHalfDroppedBits = 13;
TS_CONSTEXPR u32 kHalfRebias = 112U << 23;  // the difference of the two exponent biases
TS_CONSTEXPR float kHalfLeastNormal = 6.103515625e-05F;

// Tested on the exponent, because fast math may assume that no float is NaN.
TS_FUNCTION U32 non_finite_mask(F32 value) {
  return (as_bits(value) & kInfinityBits) == kInfinityBits ? splat(~0U) : splat(0U);
}

TS_FUNCTION F32 finite_or_zero(F32 value) { return as_float(as_bits(value) & ~non_finite_mask(value)); }

#ifndef TS_CLAMPS_MAGNITUDE
TS_FUNCTION F32 clamp_magnitude(F32 value, F32 limit) { return minimum(maximum(value, -limit), limit); }
#endif

TS_FUNCTION F32 widen_half(U32 bits) {
  const U32 magnitude = bits & (kHalfSign - 1);
  const U32 normal = (magnitude << kHalfDroppedBits) + kHalfRebias;
  // A subnormal is read with an implicit one, which is then taken away. No fp32 subnormal arises: Metal flushes those.
  const U32 subnormal = as_bits(as_float(normal + (1U << kMantissaBits)) - kHalfLeastNormal);
  const U32 finite = magnitude < kHalfImplicitOne ? subnormal : normal;
  return as_float((magnitude < kHalfInfinity ? finite : normal | kInfinityBits) | (bits & kHalfSign) << 16);
}

// Finite values past fp16's range saturate.
TS_FUNCTION U32 narrow_half(F32 value, U32 noise) {
  const U32 magnitude = as_bits(value) & kMagnitudeMask;
  const U32 least_normal = as_bits(splat(kHalfLeastNormal));
  const U32 lifted = magnitude < least_normal ? as_bits(as_float(magnitude) + kHalfLeastNormal) : magnitude;
  const U32 rounded = (lifted - kHalfRebias + (noise >> (32 - kHalfDroppedBits))) >> kHalfDroppedBits;
  const U32 finite = magnitude < least_normal ? rounded - kHalfImplicitOne : min_signed(rounded, splat(kHalfLargest));
  const U32 special = magnitude == kInfinityBits ? splat(kHalfInfinity) : splat(kHalfQuietNan);
  return (magnitude < kInfinityBits ? finite : special) | (as_bits(value) >> 16 & kHalfSign);
}

TS_FUNCTION U32 narrow_bfloat(F32 value, U32 noise) {
#ifdef TS_WIDTH
  return (as_bits(value) + (noise >> 16)) >> 16;
#else
  // CUDA's NaN has every mantissa bit set: without the cap, the noise would carry it into -0.
  return (min_signed(as_bits(value), splat(0x7fff0000U)) + (noise >> 16)) >> 16;
#endif
}

template <int Type>
TS_FUNCTION F32 widen(U32 bits) {
  if (Type == kBFloat16) return as_float(bits << 16);
  if (Type == kFloat16) return widen_half(bits);
  return as_float(bits);
}

// Stochastic rounding: away from zero with the probability that makes the result unbiased. The top bits of `noise`
// decide.
template <int Type>
TS_FUNCTION U32 narrow(F32 value, U32 noise) {
  if (Type == kBFloat16) return narrow_bfloat(value, noise);
  if (Type == kFloat16) return narrow_half(value, noise);
  return as_bits(value);
}

}  // namespace TS_LANES
}  // namespace tinsmith
