// core/adam.h's step on quantized state, with the same results, in the order that suits AVX2.
//
// With 16 registers, short loops keep their constants in them. And each reduction over the lanes, which takes as long
// as two vectors' whole step, is followed by a pass that does not need its result.
#pragma once

#include "cpu/kernels/rows.h"

#include "core/adam.h"

namespace tinsmith::TS_LANES {

// Calls `work(k)` in order, where the compiler knows whether k is odd.
template <int Count, class Work>
TS_FUNCTION void in_pairs(const Work& work) {
#pragma GCC unroll 2
  for (int pair = 0; pair < Count / 2; ++pair) {
    work(2 * pair);
    work(2 * pair + 1);
  }
}

template <int WeightType, int Bits, class Block>
TS_FUNCTION void step_in_passes(Block& block, const UpdateShared& shared, UpdateItem item, const F32* gradients,
                                float scale, U32 counter) {
  static_assert(Block::kRun == 2);
  constexpr int kCount = Block::kCount;
  F32 first[kCount];
  F32 second[kCount];
  F32 directions[kCount];
  U32 hashes[kCount];
  U32 codes[kCount];
  const Gains gains = gains_of(block.header, shared, scale);
  U32 least = splat(kInfinityBits);
  U32 greatest{};
  in_pairs<kCount>([&](int k) TS_INLINED {
    advance_moments<Bits>(block.header, get(block.first, k), gradients[k], gains, first[k], second[k]);
    least = min_signed(least, as_bits(second[k]));
    greatest = max_signed(greatest, as_bits(second[k]));
  });
  fit_second_grid<Bits, Block::kLanes>(block.header, least, greatest);
  const F32 inverse_gap = quotient(splat(1.0F), to_float(block.header.gap));
  in_pairs<kCount>([&](int k) TS_INLINED {
    hashes[k] = sample_noise(counter).weight;
    counter += u32{k % 2 == 0 ? 1U : 2U * Block::kLanes - 1} * kNoiseStride;
  });

  F32 greatest_ratio{};
  in_pairs<kCount>([&](int k) TS_INLINED {
    directions[k] = bounded_direction(first[k], second[k], shared, item);
    codes[k] = encode_second<Bits>(second[k], block.header.origin, inverse_gap, noise_of(hashes[k]).second);
    first[k] = ratio_to_stored<Bits>(block.header, first[k], codes[k]);
    greatest_ratio = greater_magnitude(greatest_ratio, first[k]);
  });
  fit_ratio_grid<Bits, Block::kLanes>(block.header, greatest_ratio, kLeastRatio);
  const F32 inverse_unit = quotient(splat(1.0F), block.header.unit);
  in_pairs<kCount>(
      [&](int k) TS_INLINED { move_weight<WeightType>(block, k, directions[k], hashes[k], shared.keep, item.rate); });

  in_pairs<kCount>([&](int k) TS_INLINED {
    put(block.first, k, encode_ratio<Bits, Bits>(first[k], inverse_unit, noise_of(hashes[k]).first) | codes[k]);
  });
}

}  // namespace tinsmith::TS_LANES
