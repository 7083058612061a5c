// The sum of (scale x)^2 over one piece of a tensor, by one group, in an order that the strides do not change.
#pragma once

#include "gpu/kernels/registers.h"
// These are written over the lanes above.
#include "core/formats.h"
#include "core/reduce.h"
#include "core/square_sum.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kSquareSumPerThread = 32;

struct SquareSumScratch {
  float sums[kSquareSumThreads / u32(kSimdWidth)];
};

template <int Type>
TS_FUNCTION void square_sum(const TS_DEVICE Stored<Type>* tensor, TS_DEVICE float* partials,
                            TS_CONSTANT SquareSumShared& shared, TS_CONSTANT SquareSumItem& item,
                            TS_GROUP SquareSumScratch& scratch, u32 group, u32 thread_index) {
  const u32 tile = kSquareSumThreads * u32(kSquareSumPerThread);
  const u64 piece = item.start + u64(group) * kSquareSumPiece;
  float sum = 0.0F;
  for (u64 start = piece; start < piece + kSquareSumPiece && start < item.count; start += tile) {
    const Share share = {start + thread_index * u32(kRun), item.count, kSquareSumThreads * u32(kRun)};
    if (item.wide != 0U && start + tile <= item.count) {
      Registers<Stored<Type>, kSquareSumPerThread> registers;
      load_runs(registers, tensor + share.first, share.stride);
      TS_UNROLL
      for (int k = 0; k < kSquareSumPerThread; ++k) {
        const float value = widen<Type>(get(registers, k)) * shared.scale;
        sum = fused(value, value, sum);
      }
    } else {
      TS_ROLLED
      for (int k = 0; k < kSquareSumPerThread && index_in(share, k) < item.count; ++k) {
        const float value = widen<Type>(u32(tensor[offset_of(shared.layout, index_in(share, k))])) * shared.scale;
        sum = fused(value, value, sum);
      }
    }
  }

  sum = reduce_sum<kSimdWidth>(sum);
  if (thread_index % u32(kSimdWidth) == 0U) scratch.sums[thread_index / u32(kSimdWidth)] = sum;
  group_barrier();
  if (thread_index == 0U) {
    for (u32 other = 1; other < kSquareSumThreads / u32(kSimdWidth); ++other) sum += scratch.sums[other];
    partials[item.first_partial + group] = sum;
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
