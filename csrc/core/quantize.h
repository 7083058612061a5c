// Blockwise int8 and NF4, in the format that docs/quantization.md describes.
//
// In choosing scales and codes, each lane works on a block of its own.
// Every choice is made on integers, or on single products of floats, so that all back ends give the same bytes.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR u32 kWeightBlock = 64;  // weights that share a scale
TS_CONSTEXPR u32 kGroupBlocks = 32;  // blocks whose scales share a grid
TS_CONSTEXPR u32 kCodesOffset = 16;  // the header's bytes
TS_CONSTEXPR int kPlainBits = 0;     // of a weight that is not quantized
TS_CONSTEXPR int kNf4Bits = 4;
TS_CONSTEXPR int kInt8Bits = 8;
// 2^120. A weight that is not smaller, or no number, makes its group's grid at least this, which marks it as unusable.
TS_CONSTEXPR u32 kUnquantizableBits = 0x7b800000U;

TS_CONSTEXPR u32 kDequantizeRuns = 4;  // that a GPU thread does
TS_CONSTEXPR u32 kMatmulRows = 2;      // that a SIMD group multiplies together
TS_CONSTEXPR u32 kMatmulSpan = 32;     // neighbours in a row that a thread multiplies at once

struct QuantizedLayout {
  u64 rows;
  u64 columns;
  u64 grids_offset;  // both in bytes
  u64 scales_offset;
};

struct QuantizeShared {
  QuantizedLayout shape;
  u64 first_block;  // that the values begin with; it begins a group
  u64 count;        // of the values
  u64 bits;
};

// A rectangle of the flattened weight, whose rows lie shape.columns apart. The output is contiguous.
struct DequantizeShared {
  QuantizedLayout shape;
  u64 first;
  u64 width;
  u64 in_step;  // whether every run of the output begins at a multiple of its length in the weight
};

struct DequantizeItem {
  RowSlice rows;
  u64 first_column;
  u32 columns;
  u32 runs;  // in each of its rows
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/formats.h"

namespace tinsmith {
namespace TS_LANES {

// The quantiles of a normal distribution that the QLoRA paper (Dettmers et al., 2023) defines as NF4.
TS_CONSTEXPR int kNf4Count = 16;
TS_CONSTEXPR float kNf4Levels[kNf4Count] = {
    -1.0F,       -0.69619280F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F, -0.09105004F, 0.0F,
    0.07958030F, 0.16093020F,  0.24611230F,  0.33791524F,  0.44070983F,  0.56261700F,  0.72295684F,  1.0F};

// A pattern is the top 20 bits of a positive float. It grows like the logarithm, by kPatternOctave for each doubling.
// A grid is the pattern of a group's greatest scale, above the 12 bits of the gap from each scale to the next.
// A scale's byte is its sign, above its step down the grid.
TS_CONSTEXPR int kGapBits = 12;
TS_CONSTEXPR u32 kGapMask = (1U << kGapBits) - 1U;
TS_CONSTEXPR u32 kPatternOctave = 1U << 11;
TS_CONSTEXPR u32 kPatternOfOne = 127U * kPatternOctave;
TS_CONSTEXPR u32 kLeastPattern = 27U * kPatternOctave;  // 2^-100: no subnormal then matters, which Metal would flush
TS_CONSTEXPR u32 kWidestGap = kPatternOctave / 4U;
TS_CONSTEXPR u32 kLastStep = 127;
TS_CONSTEXPR u32 kNegativeScale = 128;

// From a block's peak to the scales that NF4 tries. It tries both signs too, since its levels are not symmetric.
TS_CONSTEXPR u32 kShiftCount = 4;
TS_CONSTEXPR int kScaleShifts[kShiftCount] = {0, -96, 80, 160};
TS_CONSTEXPR u32 kDeepestShift = 96;

// A weight over its scale is a fixed-point number, with kRatioZero added to keep it positive.
TS_CONSTEXPR int kRatioBits = 14;
TS_CONSTEXPR u32 kRatioZero = 2U << kRatioBits;

TS_FUNCTION U32 scale_pattern(U32 grid, U32 scale) {
  return (grid >> kGapBits) - (scale & kLastStep) * (grid & kGapMask);
}

TS_FUNCTION F32 pattern_value(U32 pattern) { return as_float(pattern << kGapBits); }

TS_FUNCTION F32 with_sign_of_scale(F32 size, U32 scale) {
  return as_float(as_bits(size) | (scale & kNegativeScale) << 24);
}

// What the levels of a block's codes are multiplied by.
template <int Bits>
TS_FUNCTION F32 block_factor(U32 grid, U32 scale) {
  const F32 value = with_sign_of_scale(pattern_value(scale_pattern(grid, scale)), scale);
  return Bits == kInt8Bits ? value * 0.007874015748031496F : value;  // 1 / 127
}

TS_FUNCTION F32 int8_level(U32 code) { return to_float(code - 128U); }

// The pattern of the block's greatest magnitude, rounded up. Values that cannot be quantized become zero.
TS_FUNCTION U32 block_peak(TS_THREAD F32* values) {
  U32 greatest = splat(0U);
  TS_ROLLED
  for (u32 k = 0; k < kWeightBlock; ++k) {
    const U32 size = as_bits(values[k]) & kMagnitudeMask;
    greatest = max_signed(greatest, size);
    values[k] = size < kUnquantizableBits ? values[k] : splat(0.0F);
  }
  return (min_signed(greatest, splat(kUnquantizableBits)) + kGapMask) >> kGapBits;
}

// A block of zeros needs no scale, and must not stretch the grid.
TS_FUNCTION U32 peak_unless_zero(U32 peak) { return peak == 0U ? splat(kUnquantizableBits >> kGapBits) : peak; }

TS_FUNCTION U32 grid_between(U32 least_peak, U32 greatest_peak) {
  const U32 top = max_signed(greatest_peak, splat(kLeastPattern));
  const U32 range = top - min_signed(least_peak, top) + kDeepestShift;
  return top << kGapBits | min_signed((range + (kLastStep - 1U)) / kLastStep, splat(kWidestGap));
}

// To the least scale that is not below the pattern, or else to the top.
TS_FUNCTION U32 step_to(U32 grid, U32 pattern) {
  const U32 drop = max_signed((grid >> kGapBits) - max_signed(pattern, splat(kLeastPattern)), splat(0U));
  return min_signed(drop / (grid & kGapMask), splat(kLastStep));
}

// 2^kRatioBits over the scale. Devices divide floats differently, so it is the mantissa that is divided, as an integer.
TS_FUNCTION F32 inverse_scale(U32 grid, U32 scale) {
  const U32 pattern = scale_pattern(grid, scale);
  const U32 fraction = pattern & (kPatternOctave - 1U);
  const F32 inverse = to_float(splat(1U << 30) / (fraction + kPatternOctave));  // 2^19 over the mantissa
  const U32 octave = 2U * kPatternOfOne - u32(19 - kRatioBits) * kPatternOctave - (pattern - fraction);
  return with_sign_of_scale(inverse * pattern_value(octave), scale);
}

TS_FUNCTION U32 ratio_of(F32 value, F32 inverse) { return to_integer(value * inverse) + kRatioZero; }

TS_FUNCTION u32 nf4_ratio(int code) { return u32(int(kNf4Levels[code] * float(1 << kRatioBits))) + kRatioZero; }

TS_FUNCTION u32 nf4_bound_below(int code) { return (nf4_ratio(code - 1) + nf4_ratio(code)) >> 1; }

// Each squared error counts by the square of its weight, plus 1/16. Plain squared errors would favour scales that clip
// the largest weights, which matter most: the perplexity is then worse than without any search.
TS_FUNCTION U32 nf4_error(const TS_THREAD F32* values, F32 inverse) {
  U32 sum = splat(0U);
  TS_ROLLED
  for (u32 k = 0; k < kWeightBlock; ++k) {
    const U32 ratio = ratio_of(values[k], inverse);
    U32 level = splat(nf4_ratio(0));
    TS_UNROLL
    for (int code = 1; code < kNf4Count; ++code) level = ratio > nf4_bound_below(code) ? splat(nf4_ratio(code)) : level;
    const U32 importance = ((ratio - kRatioZero) * (ratio - kRatioZero) >> (2 * kRatioBits - 8)) + 16U;
    sum += ((ratio - level) * (ratio - level) >> 8) * importance;
  }
  return sum;
}

// The byte of the block's scale.
TS_FUNCTION U32 choose_scale(const TS_THREAD F32* values, U32 peak, U32 grid, u32 bits) {
  U32 best = step_to(grid, peak);
  if (bits == u32(kInt8Bits)) return best;
  // An error is in units of its own scale to the fourth power. They are compared in those of one octave.
  const U32 rebase = kPatternOfOne - (scale_pattern(grid, best) & ~(kPatternOctave - 1U));
  U32 least = splat(kInfinityBits);
  TS_ROLLED
  for (u32 trial = 0; trial < 2U * kShiftCount; ++trial) {
    const U32 scale = step_to(grid, peak + u32(kScaleShifts[trial / 2U])) + trial % 2U * kNegativeScale;
    const F32 size = pattern_value(scale_pattern(grid, scale) + rebase);
    const F32 square = size * size;
    const U32 error = as_bits(to_float(nf4_error(values, inverse_scale(grid, scale))) * (square * square));
    best = error < least ? scale : best;
    least = min_signed(least, error);
  }
  return best;
}

TS_FUNCTION U32 code_of(F32 value, F32 inverse, u32 bits) {
  const U32 ratio = ratio_of(value, inverse);
  // 128.5 is the code of zero, and the half that rounds to the nearest.
  if (bits == u32(kInt8Bits)) return ((ratio - kRatioZero) * 127U + (257U << (kRatioBits - 1))) >> kRatioBits;
  U32 code = splat(0U);
  TS_UNROLL
  for (int next = 1; next < kNf4Count; ++next) code = ratio > nf4_bound_below(next) ? splat(u32(next)) : code;
  return code;
}

// One of the block's words of codes, the first code in the lowest bits.
TS_FUNCTION U32 word_of_codes(const TS_THREAD F32* values, u32 word, F32 inverse, u32 bits) {
  const u32 count = 32U / bits;
  U32 codes = splat(0U);
  TS_ROLLED
  for (u32 k = 0; k < count; ++k) codes |= code_of(values[word * count + k], inverse, bits) << (k * bits);
  return codes;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

inline constexpr u64 kGroupWeights = u64{kGroupBlocks} * kWeightBlock;

struct QuantizedWeight {
  void* handle = nullptr;
  int bits = 0;
  QuantizedLayout shape{};

  [[nodiscard]] u64 count() const { return shape.rows * shape.columns; }
  [[nodiscard]] u64 bytes() const { return shape.scales_offset + divide_up(count(), kWeightBlock); }

  // Of an int8 weight that trains: see core/requantize.h.
  [[nodiscard]] u64 ninth_bits_offset() const { return divide_up(bytes(), kWideBytes) * kWideBytes; }
  [[nodiscard]] u64 trained_bytes() const { return ninth_bits_offset() + divide_up(count(), kWeightBlock) * 8; }
};

// Without its handle.
inline QuantizedWeight quantized_weight(int bits, u64 rows, u64 columns) {
  const u64 blocks = divide_up(rows * columns, kWeightBlock);
  const u64 grids = kCodesOffset + blocks * (kWeightBlock / 8) * static_cast<u64>(bits);
  return {.bits = bits, .shape = {rows, columns, grids, grids + divide_up(blocks, kGroupBlocks) * sizeof(u32)}};
}

// The values are a stretch of the flattened weight. They end with a group, or with the weight.
struct QuantizeCall {
  Operand values{};
  QuantizedWeight weight{};
  u64 first_group = 0;

  // An item is a group.
  [[nodiscard]] Work work() const { return {"quantize", divide_up(values.count, kGroupWeights), kGroupWeights}; }
};

// The output gets `rows` stretches of `width` weights, which begin at `first` and then a row of the weight apart.
struct DequantizeCall {
  QuantizedWeight weight{};
  Operand output{};
  u64 first = 0;
  u64 rows = 0;
  u64 width = 0;

  // An item is an element of the output.
  [[nodiscard]] Work work() const { return {"dequantize", output.count, 1}; }
};

// Whole rows become one long one, so that any width gets whole vectors.
inline DequantizeCall dequantize_call(const QuantizedWeight& weight, const Operand& output, u64 row, u64 column,
                                      u64 width) {
  const u64 first = row * weight.shape.columns + column;
  if (width == weight.shape.columns || width == 0) return {weight, output, first, 1, output.count};
  return {weight, output, first, output.count / width, width};
}

}  // namespace tinsmith
#endif  // TS_HOST
