// Adam's update of one block. core/update.h says what a block is.
//
//   m = beta1 m + (1 - beta1) g        v = beta2 v + (1 - beta2) g^2
//   w = keep w - rate m / (sqrt(v) correction + epsilon)
#pragma once

#include "core/quantized_state.h"
#include "core/state_format.h"
#include "core/update.h"

namespace tinsmith {
namespace TS_LANES {

TS_FUNCTION F32 adam_direction(F32 first, F32 root, float correction, float epsilon) {
  return quotient(first, fused(root, splat(correction), splat(epsilon)));
}

// State of 16 or 32 bits: every element stands alone.
template <int WeightType, int Bits, class Block>
TS_FUNCTION void step_plain(TS_THREAD Block& block, TS_CONSTANT UpdateShared& shared, UpdateItem item,
                            const TS_THREAD F32* gradients, float scale, U32 counter) {
  const int type = StateFormat<Bits, 2>::kType;
  const F32 first_gain = splat(shared.first_gain * scale);
  const F32 second_gain = splat(shared.second_gain * scale);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    const Noise noise = element_noise<Block>(counter, k);
    const F32 share = gradients[k] * second_gain;
    const F32 first = fused(gradients[k], first_gain, widen<type>(get(block.first, k)) * shared.beta1);
    const F32 second = fused(share, share, widen<type>(get(block.second, k)) * shared.beta2);
    const F32 direction = adam_direction(first, square_root(second), item.correction, shared.epsilon);
    move_weight<WeightType>(block, k, direction, noise.weight, shared.keep, item.rate);
    put(block.first, k, narrow<type>(first, noise.first));
    put(block.second, k, narrow<type>(second, noise.second));
  }
}

// What a block's quantized moments and its gradients are multiplied by.
struct Gains {
  F32 first;
  F32 second;
  F32 decayed_unit;
  F32 beta2;
};

TS_FUNCTION Gains gains_of(Header header, TS_CONSTANT UpdateShared& shared, float scale) {
  const Gains gains = {splat(shared.first_gain * scale), splat(shared.second_gain * scale), header.unit * shared.beta1,
                       splat(shared.beta2)};
  return gains;
}

template <int Bits>
TS_FUNCTION void advance_moments(Header header, U32 codes, F32 gradient, Gains gains, TS_THREAD F32& first,
                                 TS_THREAD F32& second) {
  const F32 stored = decode_second(header, worked_codes<Bits>(codes & ((1U << Bits) - 1)));
  const F32 root = picked<Bits>(square_root(stored), codes);
  const F32 share = gradient * gains.second;
  first = fused(decode_ratio<Bits>(codes, gains.decayed_unit), root, gradient * gains.first);
  second = fused(share, share, picked<Bits>(stored * gains.beta2, codes));
}

// Rounding can break the bound that exact Adam obeys; unclamped, 4-bit state takes steps of many times lr.
TS_FUNCTION F32 bounded(F32 first, F32 root, TS_CONSTANT UpdateShared& shared) {
  return clamp_magnitude(first, root * shared.ratio_limit);
}

template <int Bits>
TS_FUNCTION F32 ratio_to_stored(Header header, F32 first, U32 code) {
  return first * picked<Bits>(inverse_root_estimate(decode_second(header, worked_codes<Bits>(code))), code);
}

// State of 4 or 8 bits: three passes, with a reduction over the lanes before each grid is known.
template <int WeightType, int Bits, class Block>
TS_FUNCTION void step_quantized(TS_THREAD Block& block, TS_CONSTANT UpdateShared& shared, UpdateItem item,
                                const TS_THREAD F32* gradients, float scale, U32 counter) {
  const Gains gains = gains_of(block.header, shared, scale);
  F32 first[Block::kCount];
  F32 second[Block::kCount];
  U32 least = splat(kInfinityBits);
  U32 greatest = splat(0U);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    advance_moments<Bits>(block.header, get(block.first, k), gradients[k], gains, first[k], second[k]);
    least = min_signed(least, as_bits(second[k]));
    greatest = max_signed(greatest, as_bits(second[k]));
  }
  fit_second_grid<Bits, Block::kLanes>(block.header, least, greatest);

  const F32 inverse_gap = quotient(splat(1.0F), to_float(block.header.gap));
  U32 pending[Block::kCount];  // the first moment's noise above, the second moment's code below
  F32 greatest_ratio = splat(0.0F);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    const Noise noise = element_noise<Block>(counter, k);
    const F32 root = square_root(second[k]);
    first[k] = bounded(first[k], root, shared);
    const F32 direction = adam_direction(first[k], root, item.correction, shared.epsilon);
    move_weight<WeightType>(block, k, direction, noise.weight, shared.keep, item.rate);
    const U32 code = encode_second<Bits>(second[k], block.header.origin, inverse_gap, noise.second);
    first[k] = ratio_to_stored<Bits>(block.header, first[k], code);
    greatest_ratio = greater_magnitude(greatest_ratio, first[k]);
    pending[k] = noise.first + code;
  }
  fit_ratio_grid<Bits, Block::kLanes>(block.header, greatest_ratio, kLeastRatio);

  const F32 inverse_unit = quotient(splat(1.0F), block.header.unit);
  TS_UNROLL
  for (int k = 0; k < Block::kCount; ++k) {
    put(block.first, k,
        encode_ratio<Bits, Bits>(first[k], inverse_unit, pending[k]) | (pending[k] & ((1U << Bits) - 1)));
  }
}

template <int WeightType, int Bits, class Block>
TS_FUNCTION void apply_rule(StateFormat<Bits, 2> /*format*/, TS_THREAD Block& block, TS_CONSTANT UpdateShared& shared,
                            UpdateItem item, const TS_THREAD F32* gradients, float scale, U32 counter) {
  if (StateFormat<Bits, 2>::kQuantized != 0) {
    step_quantized<WeightType, StateFormat<Bits, 2>::kCodeBits>(block, shared, item, gradients, scale, counter);
  } else {
    step_plain<WeightType, Bits>(block, shared, item, gradients, scale, counter);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
