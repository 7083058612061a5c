// A thread's share of an int8 weight in an optimizer's step. A GPU group has one of the weight's groups.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/requantize.h"
#include "core/update.h"
#include "gpu/kernels/update_shape.h"

namespace tinsmith {
namespace TS_LANES {

static_assert(kUpdateTile == kGroupBlocks * kWeightBlock, "one GPU group decides on a grid");

TS_CONSTEXPR int kUpdateRuns = kUpdatePerThread / kRun;
TS_CONSTEXPR u32 kUpdateSimdGroups = kUpdateThreads / u32(kSimdWidth);

struct UpdateScratch {
  u32 least[kUpdateSimdGroups];
  u32 greatest[kUpdateSimdGroups];
};

struct Int8Share {
  Registers<u8, kRun> codes[kUpdateRuns];
  u32 ninth_bits[kUpdateRuns];
  u32 scales[kUpdateRuns];
  u32 grid;
};

// Where the parts lie, in bytes.
struct Int8Places {
  u64 codes;  // of the tensor's first element
  u64 grids;
  u64 scales;
  u64 ninth_bits;
};

TS_FUNCTION Int8Places int8_places(TS_CONSTANT CodePlace& place) {
  const u64 grids = kCodesOffset + u64(place.blocks) * kWeightBlock;
  const u64 scales = grids + u64((place.blocks + kGroupBlocks - 1U) / kGroupBlocks) * 4U;
  const u64 ninth_bits = (scales + place.blocks + 15U) / 16U * 16U;
  const Int8Places places = {kCodesOffset + u64(place.first_group) * kUpdateTile, grids + u64(place.first_group) * 4U,
                             scales + u64(place.first_group) * kGroupBlocks,
                             ninth_bits + u64(place.first_group) * (kUpdateTile / kRowRun)};
  return places;
}

TS_FUNCTION Int8Share load_int8(const TS_DEVICE u8* bytes, Int8Places places, Share share) {
  Int8Share held = {};
  held.grid = reinterpret_cast<const TS_DEVICE u32*>(bytes + places.grids)[share.first / kUpdateTile];
  TS_UNROLL
  for (int run = 0; run < kUpdateRuns; ++run) {
    const u64 first = index_in(share, run * kRun);
    if (first < share.count) {
      load_runs(held.codes[run], bytes + places.codes + first, 0U);
      held.ninth_bits[run] = u32(bytes[places.ninth_bits + first / kRowRun]);
      held.scales[run] = u32(bytes[places.scales + first / kWeightBlock]);
    }
  }
  return held;
}

TS_FUNCTION float level_at(const TS_THREAD Int8Share& held, int k) {
  return fine_level(get(held.codes[k / kRun], k % kRun), held.ninth_bits[k / kRun] >> (k % kRun) & 1U);
}

template <class Weights>
TS_FUNCTION void widen_int8(TS_THREAD Weights& weights, const TS_THREAD Int8Share& held) {
  TS_UNROLL
  for (int k = 0; k < kUpdatePerThread; ++k) {
    const float factor = block_factor<kInt8Bits>(held.grid, held.scales[k / kRun]);
    put(weights, k, as_bits(level_at(held, k) * factor));
  }
}

// Every thread of the group must call it.
template <class Block>
TS_FUNCTION void store_int8(TS_DEVICE u8* bytes, Int8Places places, Share share, TS_THREAD Block& block, Int8Share held,
                            u32 counter, TS_GROUP UpdateScratch& scratch, u32 thread_index) {
  const int block_threads = int(kWeightBlock) / kRun;
  float greatest[kUpdateRuns];
  u32 outgrown[kUpdateRuns];
  u32 least_peak = peak_unless_zero(0U);
  u32 greatest_outgrown = 0U;
  TS_UNROLL
  for (int run = 0; run < kUpdateRuns; ++run) {
    const u64 first = index_in(share, run * kRun);
    greatest[run] = 0.0F;
    if (first + kRowRun > share.count) {  // what fills the last block stays zero
      TS_UNROLL
      for (int k = 0; k < kRun; ++k) {
        if (first + u32(k) >= share.count) put(block.weights, run * kRun + k, 0U);
      }
    }
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      greatest[run] = greater_magnitude(greatest[run], as_float(get(block.weights, run * kRun + k)));
    }
    greatest[run] = as_float(reduce_max_signed<block_threads>(as_bits(greatest[run])));
    outgrown[run] = outgrown_peak(greatest[run], block_factor<kInt8Bits>(held.grid, held.scales[run]));
    least_peak = min_signed(least_peak, peak_unless_zero(peak_pattern(greatest[run])));
    greatest_outgrown = max_signed(greatest_outgrown, outgrown[run]);
  }
  TS_UNROLL
  for (int distance = block_threads; distance < kSimdWidth; distance *= 2) {
    least_peak = min_signed(least_peak, exchange(least_peak, distance));
    greatest_outgrown = max_signed(greatest_outgrown, exchange(greatest_outgrown, distance));
  }
  if (thread_index % u32(kSimdWidth) == 0U) {
    scratch.least[thread_index / u32(kSimdWidth)] = least_peak;
    scratch.greatest[thread_index / u32(kSimdWidth)] = greatest_outgrown;
  }
  group_barrier();
  TS_UNROLL
  for (u32 other = 0; other < kUpdateSimdGroups; ++other) {
    least_peak = min_signed(least_peak, scratch.least[other]);
    greatest_outgrown = max_signed(greatest_outgrown, scratch.greatest[other]);
  }
  const u32 grid = next_grid(held.grid, least_peak, greatest_outgrown);
  if (thread_index == 0U && grid != held.grid) {
    reinterpret_cast<TS_DEVICE u32*>(bytes + places.grids)[share.first / kUpdateTile] = grid;
  }

  TS_UNROLL
  for (int run = 0; run < kUpdateRuns; ++run) {
    const u64 first = index_in(share, run * kRun);
    if (first >= share.count) continue;
    const bool stays = grid == held.grid && outgrown[run] == 0U;
    if (!stays) {
      held.scales[run] = roomy_scale(grid, greatest[run]);
      if (first % kWeightBlock == 0U) bytes[places.scales + first / kWeightBlock] = u8(held.scales[run]);
    }
    const float factor = block_factor<kInt8Bits>(grid, held.scales[run]);
    const float inverse = quotient(1.0F, factor);
    Registers<u8, kRun> codes = {};
    u32 ninth_bits = 0U;
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      const int element = run * kRun + k;
      const u32 code = moved_code(as_float(get(block.weights, element)), stays ? level_at(held, element) : 0.0F, factor,
                                  inverse, element_noise<Block>(counter, element).weight);
      put(codes, k, code >> 1);
      ninth_bits |= (code & 1U) << k;
    }
    store_runs(bytes + places.codes + first, 0U, codes);
    bytes[places.ninth_bits + first / kRowRun] = u8(ninth_bits);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
