// Lanes for AVX-512 (F, BW, DQ and VL).
#pragma once

#include <immintrin.h>

#define TS_WIDTH 16
#include "cpu/simd/vectors.h"

namespace tinsmith::TS_LANES {

TS_FUNCTION U32 load(const u8* source) { return cast<U32>(_mm512_cvtepu8_epi32(read<__m128i>(source))); }
TS_FUNCTION U32 load(const u16* source) { return cast<U32>(_mm512_cvtepu16_epi32(read<__m256i>(source))); }
TS_FUNCTION void store(u8* target, U32 value) { write(target, _mm512_cvtepi32_epi8(cast<__m512i>(value))); }
TS_FUNCTION void store(u16* target, U32 value) { write(target, _mm512_cvtepi32_epi16(cast<__m512i>(value))); }

#define TS_CONVERTS_HALF
TS_FUNCTION F32 from_half(U32 bits) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(cast<__m512i>(bits))); }
TS_FUNCTION U32 to_half(F32 value) {
  return cast<U32>(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
}

TS_FUNCTION F32 fused(F32 left, F32 right, F32 addend) { return _mm512_fmadd_ps(left, right, addend); }
TS_FUNCTION F32 minimum(F32 left, F32 right) { return _mm512_min_ps(left, right); }
TS_FUNCTION F32 maximum(F32 left, F32 right) { return _mm512_max_ps(left, right); }
TS_FUNCTION F32 square_root(F32 value) { return _mm512_sqrt_ps(value); }
TS_FUNCTION F32 inverse_root_estimate(F32 value) { return _mm512_rsqrt14_ps(value); }

#define TS_CLAMPS_MAGNITUDE
inline constexpr int kLesserMagnitudeWithFirstSign = 2;
TS_FUNCTION F32 clamp_magnitude(F32 value, F32 limit) {
  return _mm512_range_ps(value, limit, kLesserMagnitudeWithFirstSign);
}

// By the lowest four bits of each index.
#define TS_HAS_16_LANES
TS_FUNCTION F32 lanes_at(F32 lanes, U32 index) { return _mm512_permutexvar_ps(cast<__m512i>(index), lanes); }

// Of a table of 16.
TS_FUNCTION F32 look_up(const float* table, U32 index) { return lanes_at(read<F32>(table), index); }

TS_FUNCTION bool any_lane(U32 value) { return _mm512_test_epi32_mask(cast<__m512i>(value), cast<__m512i>(value)) != 0; }

TS_FUNCTION U32 exchange(U32 value, int distance) {
  const U32 sources = lane_indices() ^ static_cast<u32>(distance);
  return cast<U32>(_mm512_permutexvar_epi32(cast<__m512i>(sources), cast<__m512i>(value)));
}

}  // namespace tinsmith::TS_LANES
