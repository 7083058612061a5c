// core/adam.h's step on bf16 weights and quantized state, with the same results, in the order that suits AVX2.
//
// With 16 registers, short loops keep their constants in them. Each pass takes several blocks, so that none waits for
// the reduction before it, and has one root or one quotient, so that the divider never works alone. A lane has two
// neighbouring elements, as in pairs.h, whose weights and codes are put together in the halves of its word.
#pragma once

#include "cpu/kernels/rows.h"

#include "core/adam.h"
#include "cpu/kernels/pairs.h"

#ifdef TS_JOINS_HALVES
namespace tinsmith::TS_LANES {

// Neighbouring blocks, all whole and contiguous.
template <int Bits>
class AdamPasses {
 public:
  using Format = StateFormat<Bits, 2>;
  using Codes = typename Format::First;
  static constexpr std::size_t kElements = 1024;  // what is kept of them between passes fills 18 KiB
  static constexpr std::size_t kBlocks = kElements / Format::kBlock;

  // `counter` is that of each lane's first element. Returns whether a gradient was non-finite.
  TS_FUNCTION bool step(u16* weights, const u16* gradients, Codes* codes, Header* headers, const UpdateShared& shared,
                        UpdateItem item, U32 counter) {
    bool non_finite = false;
    for (std::size_t block = 0; block < kBlocks; ++block) {
      const u16* const own = gradients + block * Format::kBlock;
      if (is_ordinary(own) && shared.coupled_decay == 0.0F) {
        advance(block, headers[block], gains_of(headers[block], shared, shared.gradient_scale), weights, codes,
                [&](std::size_t pair, bool odd) TS_INLINED {
                  if (!odd) __builtin_prefetch(own + pair * kPair + kElements);
                  return widen<kBFloat16>(HalfWords{read<U32>(own + pair * kPair), odd});
                });
      } else {
        Operands operands{weights + block * Format::kBlock, own};
        F32 safe[Operands::kCount];
        const float scale = read_gradients<kBFloat16, kBFloat16>(operands, shared, safe, non_finite);
        advance(block, headers[block], gains_of(headers[block], shared, scale), weights, codes,
                [&](std::size_t pair, bool odd) TS_INLINED { return safe[2 * pair + (odd ? 1 : 0)]; });
      }
    }
    for (std::size_t block = 0; block < kBlocks; ++block) {
      fit_second_grid<Bits, kWidth>(headers[block], least_[block], greatest_[block]);
      inverses_[block] = quotient(splat(1.0F), to_float(headers[block].gap));
    }
    for (auto& hashes : hashes_) {
      hashes[0] = sample_noise(counter).weight;
      hashes[1] = sample_noise(counter + kNoiseStride).weight;
      counter += u32{kPair} * kNoiseStride;
    }
    for (std::size_t block = 0; block < kBlocks; ++block) round_second(block, headers[block], shared);
    for (std::size_t block = 0; block < kBlocks; ++block) {
      fit_ratio_grid<Bits, kWidth>(headers[block], as_float(greatest_[block]), kLeastRatio);
      inverses_[block] = quotient(splat(1.0F), headers[block].unit);
    }
    for (std::size_t block = 0; block < kBlocks; ++block) finish(block, weights, codes, shared, item);
    return non_finite;
  }

 private:
  static constexpr std::size_t kPair = std::size_t{2} * kWidth;  // the elements of two vectors
  static constexpr std::size_t kPairs = kElements / kPair;

  struct Operands {
    static constexpr int kCount = Format::kBlock / kWidth;
    Pairs<u16> weights;
    Pairs<const u16> gradients;
  };

  // Whether a block's are all below 2, as `read_gradients` asks.
  TS_FUNCTION static bool is_ordinary(const u16* gradients) {
    U32 seen{};
    for (std::size_t at = 0; at < Format::kBlock; at += kPair) seen |= read<U32>(gradients + at);
    return !any_lane(seen & (kAtLeastTwoBit | kAtLeastTwoBit >> 16));
  }

  template <class Work>
  TS_FUNCTION static void each_pair(std::size_t block, const Work& work) {
    constexpr std::size_t kCount = kPairs / kBlocks;
#pragma GCC unroll 2
    for (std::size_t index = 0; index < kCount; ++index) work(block * kCount + index);
  }

  // `gradient_of(pair, odd)` counts from the block's start.
  template <class Gradients>
  TS_FUNCTION void advance(std::size_t block, Header header, Gains gains, const u16* weights, const Codes* codes,
                           const Gradients& gradient_of) {
    U32 least = splat(kInfinityBits);
    U32 greatest{};
    each_pair(block, [&](std::size_t pair) TS_INLINED {
      const std::size_t at = pair * kPair;
      __builtin_prefetch(weights + at);
      __builtin_prefetch(codes + at + kElements);
      const U32 both = Bits == 4 ? load(reinterpret_cast<const u16*>(codes + at)) : read<U32>(codes + at);
      for (const bool odd : {false, true}) {
        const U32 own = odd ? both >> 2 * Bits : both & ((1U << 2 * Bits) - 1);
        const F32 gradient = gradient_of(pair - block * (kPairs / kBlocks), odd);
        advance_moments<Bits>(header, own, gradient, gains, first_[pair][odd], second_[pair][odd]);
        least = min_signed(least, as_bits(second_[pair][odd]));
        greatest = max_signed(greatest, as_bits(second_[pair][odd]));
      }
    });
    least_[block] = least;
    greatest_[block] = greatest;
  }

  TS_FUNCTION void round_second(std::size_t block, Header header, const UpdateShared& shared) {
    const F32 inverse_gap = inverses_[block];
    F32 greatest{};
    each_pair(block, [&](std::size_t pair) TS_INLINED {
      U32 codes[2];
      for (const bool odd : {false, true}) {
        F32& first = first_[pair][odd];
        F32& second = second_[pair][odd];
        codes[odd] = encode_second<Bits>(second, header.origin, inverse_gap, noise_of(hashes_[pair][odd]).second);
        second = square_root(second);
        first = bounded(first, second, shared);
        ratios_[pair][odd] = ratio_to_stored<Bits>(header, first, codes[odd]);
        greatest = greater_magnitude(greatest, ratios_[pair][odd]);
      }
      second_codes_[pair] = codes[0] | codes[1] << 16;
    });
    greatest_[block] = as_bits(greatest);
  }

  // Both roundings are a sum whose upper half is the result.
  TS_FUNCTION void finish(std::size_t block, u16* weights, Codes* codes, const UpdateShared& shared, UpdateItem item) {
    const F32 inverse_unit = inverses_[block];
    each_pair(block, [&](std::size_t pair) TS_INLINED {
      const std::size_t at = pair * kPair;
      const U32 both = read<U32>(weights + at);
      U32 moved[2];
      U32 positions[2];
      for (const bool odd : {false, true}) {
        const U32 hash = hashes_[pair][odd];
        const F32 direction = adam_direction(first_[pair][odd], second_[pair][odd], item.correction, shared.epsilon);
        const F32 weight = moved_weight(widen<kBFloat16>(HalfWords{both, odd}), direction, shared.keep, item.rate);
        moved[odd] = as_bits(weight) + (hash >> 16);
        const U32 position = as_bits(ratio_position<Bits>(ratios_[pair][odd], inverse_unit));
        positions[odd] = (Bits == 4 ? position >> 3 : position << 1) + (hash & 0xffffU);
      }
      write(weights + at, upper_halves(moved[0], moved[1]));
      constexpr u32 kFirstCodes = (((1U << Bits) - 1) << Bits) * 0x10001U;
      const U32 words = (upper_halves(positions[0], positions[1]) << Bits & kFirstCodes) | second_codes_[pair];
      if constexpr (Bits == 4) {
        store_halves(codes + at, words);
      } else {
        write(codes + at, words);
      }
    });
  }

  F32 first_[kPairs][2];
  F32 second_[kPairs][2];  // and from `round_second` on, its root
  F32 ratios_[kPairs][2];
  U32 hashes_[kPairs][2];
  U32 second_codes_[kPairs];
  U32 least_[kBlocks];
  U32 greatest_[kBlocks];  // the second moment, and then the ratio
  F32 inverses_[kBlocks];  // of the gap, and then of the unit
};

}  // namespace tinsmith::TS_LANES
#endif
