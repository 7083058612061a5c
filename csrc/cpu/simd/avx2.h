// Lanes for AVX2 with FMA, and with F16C, which is older than both.
#pragma once

#include <immintrin.h>

#define TS_WIDTH 8
#include "cpu/simd/vectors.h"

namespace tinsmith::TS_LANES {

TS_FUNCTION __m128i pack_to_shorts(U32 value) {
  const auto words = cast<__m256i>(value);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

TS_FUNCTION U32 load(const u8* source) { return cast<U32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source))); }
TS_FUNCTION U32 load(const u16* source) { return cast<U32>(_mm256_cvtepu16_epi32(read<__m128i>(source))); }
TS_FUNCTION void store(u16* target, U32 value) { write(target, pack_to_shorts(value)); }
TS_FUNCTION void store(u8* target, U32 value) {
  const __m128i shorts = pack_to_shorts(value);
  _mm_storeu_si64(target, _mm_packus_epi16(shorts, shorts));
}

#define TS_CONVERTS_HALF
TS_FUNCTION F32 from_half(U32 bits) { return _mm256_cvtph_ps(pack_to_shorts(bits)); }
TS_FUNCTION U32 to_half(F32 value) {
  return cast<U32>(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
}

TS_FUNCTION F32 fused(F32 left, F32 right, F32 addend) { return _mm256_fmadd_ps(left, right, addend); }
TS_FUNCTION F32 minimum(F32 left, F32 right) { return _mm256_min_ps(left, right); }
TS_FUNCTION F32 maximum(F32 left, F32 right) { return _mm256_max_ps(left, right); }
TS_FUNCTION F32 square_root(F32 value) { return _mm256_sqrt_ps(value); }
TS_FUNCTION F32 inverse_root_estimate(F32 value) { return _mm256_rsqrt_ps(value); }

// Of a table of 16.
TS_FUNCTION F32 look_up(const float* table, U32 index) {
  const __m256 low = _mm256_permutevar8x32_ps(read<__m256>(table), cast<__m256i>(index));
  const __m256 high = _mm256_permutevar8x32_ps(read<__m256>(table + kWidth), cast<__m256i>(index));
  return _mm256_blendv_ps(low, high, as_float(index << 28));
}

TS_FUNCTION bool any_lane(U32 value) { return _mm256_testz_si256(cast<__m256i>(value), cast<__m256i>(value)) == 0; }

TS_FUNCTION U32 exchange(U32 value, int distance) {
  const U32 sources = lane_indices() ^ static_cast<u32>(distance);
  return cast<U32>(_mm256_permutevar8x32_epi32(cast<__m256i>(value), cast<__m256i>(sources)));
}

}  // namespace tinsmith::TS_LANES
