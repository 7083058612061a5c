// The update of one block by a rule that keeps one moment, or none. core/update.h says what a block is.
//
//   d = carry m + blend g, or its sign        w = keep w - rate d        m = beta1 m + first_gain g
//
// For Adafactor, g has been multiplied by its factors.
#pragma once

#include "core/quantized_state.h"
#include "core/state_format.h"
#include "core/update.h"

namespace tinsmith {
namespace TS_LANES {

TS_FUNCTION F32 sign_of(F32 value) {
  const U32 one = as_bits(splat(1.0F)) | (as_bits(value) & ~kMagnitudeMask);
  return as_float((as_bits(value) & kMagnitudeMask) == 0U ? splat(0U) : one);
}

template <class Format, class Block>
TS_FUNCTION F32 read_moment(TS_THREAD Block& block, int k) {
  const int words = Block::kCount / Format::kPerWord;
  const U32 word = get(block.first, k % words);
  if (Format::kQuantized == 0) return widen<Format::kType>(word);
  return decode_alone<Format::kCodeBits>(block.header, word >> (k / words * Format::kCodeBits));
}

template <class Format, class Block>
TS_FUNCTION void quantize_moments(TS_THREAD Block& block, const TS_THREAD F32* moments, U32 counter) {
  F32 greatest = splat(0.0F);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) greatest = greater_magnitude(greatest, moments[k]);
  fit_ratio_grid<Format::kCodeBits, Block::kLanes>(block.header, greatest, kLeastLoneMoment);

  const F32 inverse_unit = quotient(splat(1.0F), block.header.unit);
  const int words = Block::kCount / Format::kPerWord;
  TS_UNROLL
  for (int word = 0; word < words; ++word) {
    U32 codes = splat(0U);
    TS_UNROLL
    for (int place = 0; place < Format::kPerWord; ++place) {
      const int k = word + place * words;
      // The first sample has only 16 bits, too few for a moment far below its block's largest.
      const U32 noise = element_noise<Block>(counter, k).second;
      const U32 code = encode_ratio<Format::kCodeBits>(moments[k], inverse_unit, noise);
      codes |= code << (place * Format::kCodeBits);
    }
    put(block.first, word, codes);
  }
}

template <int WeightType, int Bits, class Block>
TS_FUNCTION void apply_rule(StateFormat<Bits, 1> /*format*/, TS_THREAD Block& block, TS_CONSTANT UpdateShared& shared,
                            UpdateItem item, const TS_THREAD F32* gradients, float scale, U32 counter) {
  using Format = StateFormat<Bits, 1>;
  const F32 gain = splat(shared.first_gain * item.correction * scale);
  const F32 blend = splat(shared.blend * item.correction * scale);
  const bool only_sign = (shared.flags & kSignedDirection) != 0U;
  F32 moments[Block::kCount];
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    const Noise noise = element_noise<Block>(counter, k);
    const F32 moment = Bits == 0 ? splat(0.0F) : read_moment<Format>(block, k);
    const F32 direction = Bits == 0 ? gradients[k] * blend : fused(gradients[k], blend, moment * shared.carry);
    move_weight<WeightType>(block, k, only_sign ? sign_of(direction) : direction, noise.weight, shared.keep, item.rate);
    moments[k] = fused(gradients[k], gain, moment * shared.beta1);
    if (Bits != 0 && Format::kQuantized == 0) {
      put(block.first, k % (Block::kCount / Format::kPerWord), narrow<Format::kType>(moments[k], noise.first));
    }
  }
  if (Format::kQuantized != 0) quantize_moments<Format>(block, moments, counter);
}

}  // namespace TS_LANES
}  // namespace tinsmith
