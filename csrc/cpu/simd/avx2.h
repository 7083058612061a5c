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

#define TS_JOINS_HALVES
// The upper halves of two words, as the halves of one.
TS_FUNCTION U32 upper_halves(U32 low, U32 high) {
  return cast<U32>(_mm256_blend_epi16(cast<__m256i>(low >> 16), cast<__m256i>(high), 0xaa));
}

// Each half of a word as a byte.
TS_FUNCTION void store_halves(u8* target, U32 value) {
  const auto words = cast<__m256i>(value);
  write(target, _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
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

// Looks up 32 nibbles at once, a byte of their floats at a time: shuffles of bytes are cheaper than those of words.
#define TS_LOOKS_UP_NIBBLES
class NibbleTable {
 public:
  static constexpr int kVectors = 4;

  TS_FUNCTION explicit NibbleTable(const float* table) {
    for (int plane = 0; plane < 4; ++plane) {
      u8 bytes[32];
      for (int k = 0; k < 32; ++k) bytes[k] = static_cast<u8>(read<u32>(table + k % 16) >> 8 * plane);
      planes_[plane] = read<__m256i>(bytes);
    }
  }

  TS_FUNCTION void look_up(const u8* nibbles, F32* values) const {
    // Unpacking keeps to each half of a register. So the lower gets the first four of every eight nibbles.
    const __m256i order = _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  //
                                           2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
    const U32 spread = cast<U32>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(nibbles)), order));
    const auto codes = cast<__m256i>((spread | spread << 4) & 0x0f0f0f0fU);
    __m256i bytes[4];
    for (int plane = 0; plane < 4; ++plane) bytes[plane] = _mm256_shuffle_epi8(planes_[plane], codes);
    const __m256i lows[2] = {_mm256_unpacklo_epi8(bytes[0], bytes[1]), _mm256_unpackhi_epi8(bytes[0], bytes[1])};
    const __m256i highs[2] = {_mm256_unpacklo_epi8(bytes[2], bytes[3]), _mm256_unpackhi_epi8(bytes[2], bytes[3])};
    for (int k = 0; k < kVectors; k += 2) {
      values[k] = cast<F32>(_mm256_unpacklo_epi16(lows[k / 2], highs[k / 2]));
      values[k + 1] = cast<F32>(_mm256_unpackhi_epi16(lows[k / 2], highs[k / 2]));
    }
  }

 private:
  __m256i planes_[4]{};
};

TS_FUNCTION bool any_lane(U32 value) { return _mm256_testz_si256(cast<__m256i>(value), cast<__m256i>(value)) == 0; }

TS_FUNCTION U32 exchange(U32 value, int distance) {
  const auto words = cast<__m256i>(value);
  if (distance == 4) return cast<U32>(_mm256_permute2x128_si256(words, words, 1));
  return cast<U32>(distance == 2 ? _mm256_shuffle_epi32(words, 0x4e) : _mm256_shuffle_epi32(words, 0xb1));
}

}  // namespace tinsmith::TS_LANES
