// The two grids that quantized moments lie on, and stochastic rounding onto them.
//
// The second moment v lies on an even grid over its fp32 bit pattern, which is a logarithm at no cost. The first
// moment is stored as m / sqrt(stored v), whose range is narrow, on an even grid that is symmetric around zero.
// A rule's only moment lies on such a grid itself.
#pragma once

#include "core/formats.h"
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kWidestSpan = 32U << 23;              // 32 octaves
TS_CONSTEXPR u32 kLeastSecondMoment = 7U << 23;        // 2^-120: never zero, and still normal after a decay
TS_CONSTEXPR float kLeastRatio = 9.3132257e-10F;       // 2^-30: an idle block comes to rest short of the subnormals
TS_CONSTEXPR float kLeastLoneMoment = 7.8886091e-31F;  // 2^-100, likewise
TS_CONSTEXPR float kGridMargin = 1.0000019073486F;     // 1 + 2^-19: no rounding error can push a value off its grid

// One block's header, in every lane that works on the block.
struct Header {
  F32 unit;
  U32 origin;
  U32 gap;
};

// The code nearest below `position` + noise, `Shift` bits up. `position` arrives with 2^Bits added, so that its
// mantissa is the position in fixed point, and the rounding is one integer sum.
template <int Bits, int Shift = 0>
TS_FUNCTION U32 round_to_code(F32 position, U32 noise) {
  const U32 sum = as_bits(position) + (noise >> (32 - kMantissaBits + Bits));
  return sum >> (kMantissaBits - Bits - Shift) & (((1U << Bits) - 1) << Shift);
}

template <int Bits, int Lanes>
TS_FUNCTION void fit_second_grid(TS_THREAD Header& header, U32 least, U32 greatest) {
  const U32 top = max_signed(reduce_max_signed<Lanes>(greatest), splat(kLeastSecondMoment));
  header.origin = max_signed(max_signed(reduce_min_signed<Lanes>(least), top - kWidestSpan), splat(kLeastSecondMoment));
  header.gap = to_integer(to_float(top - header.origin) * (kGridMargin / float((1 << Bits) - 1))) + 1U;
}

template <int Bits>
TS_FUNCTION U32 encode_second(F32 second, U32 origin, F32 inverse_gap, U32 noise) {
  const F32 above = to_float(max_signed(as_bits(second) - origin, splat(0U)));
  return round_to_code<Bits>(fused(above, inverse_gap, splat(float(1 << Bits))), noise);
}

TS_FUNCTION F32 decode_second(Header header, U32 code) { return as_float(header.origin + header.gap * code); }

// Sixteen lanes hold a whole 4-bit grid. There, a function of a code is worked out once for all of `worked_codes`,
// which are the same throughout a block, and `picked` finds each element's result. Elsewhere both change nothing.
template <int Bits>
TS_FUNCTION U32 worked_codes(U32 code) {
#ifdef TS_HAS_16_LANES
  if (Bits == 4) return lane_indices();
#endif
  return code;
}

template <int Bits>
TS_FUNCTION F32 picked(F32 results, U32 code) {
#ifdef TS_HAS_16_LANES
  if (Bits == 4) return lanes_at(results, code);
#endif
  (void)code;
  return results;
}

// `greatest` is each lane's largest |ratio|.
template <int Bits, int Lanes>
TS_FUNCTION void fit_ratio_grid(TS_THREAD Header& header, F32 greatest, float least_top) {
  const U32 top = reduce_max_signed<Lanes>(as_bits(maximum(greatest, splat(least_top))));
  header.unit = as_float(top) * (kGridMargin / float((1 << (Bits - 1)) - 1));
}

template <int Bits>
TS_FUNCTION F32 ratio_position(F32 ratio, F32 inverse_unit) {
  return fused(ratio, inverse_unit, splat(float((1 << Bits) + (1 << (Bits - 1)))));
}

template <int Bits, int Shift = 0>
TS_FUNCTION U32 encode_ratio(F32 ratio, F32 inverse_unit, U32 noise) {
  return round_to_code<Bits, Shift>(ratio_position<Bits>(ratio, inverse_unit), noise);
}

// The ratio in an element's pair of codes.
template <int Bits>
TS_FUNCTION F32 decode_ratio(U32 codes, F32 unit) {
#ifdef TS_WIDTH
  return fused(to_float(codes >> Bits), unit, unit * -float(1 << (Bits - 1)));
#else
  // A GPU converts slowly. In a float of magnitude 2^(23 - Bits), the upper code's place is worth one.
  const float base = float(1 << (kMantissaBits - Bits));
  return (as_float((codes & (((1U << Bits) - 1) << Bits)) | as_bits(splat(base))) - (base + float(1 << (Bits - 1)))) *
         unit;
#endif
}

// A rule's only moment, from the lowest bits of `codes`.
template <int Bits>
TS_FUNCTION F32 decode_alone(Header header, U32 codes) {
  return (to_float(codes & ((1U << Bits) - 1)) - float(1 << (Bits - 1))) * header.unit;
}

}  // namespace TS_LANES
}  // namespace tinsmith
