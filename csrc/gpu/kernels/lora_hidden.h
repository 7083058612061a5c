// An adapter's hidden activation. It has few elements, so a whole group sums each, and all its reads start at once.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/lora_hidden.h"
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kHiddenRuns = 4;  // that a thread reads before it waits

struct HiddenSums {
  float of[kStretchItems];
};

template <int Type, int LoraType>
TS_FUNCTION void lora_hidden(const TS_DEVICE Stored<Type>* inputs, const TS_DEVICE Stored<LoraType>* lora_a,
                             TS_DEVICE float* hidden, TS_CONSTANT LoraHiddenShared& shared,
                             TS_CONSTANT LoraHiddenItem& item, TS_GROUP HiddenSums& sums, u32 group, u32 thread_index) {
  const u32 place = u32(item.elements.first) + group;
  const TS_DEVICE Stored<Type>* input = inputs + u64(place / item.rank) * shared.width;
  const TS_DEVICE Stored<LoraType>* row = lora_a + u64(place % item.rank) * shared.width;
  float sum = 0.0F;
  TS_ROLLED
  for (u32 first = thread_index * kRowRun; first < shared.width; first += u32(kHiddenRuns) * kRowThreads * kRowRun) {
    Run<Type> values[kHiddenRuns];
    Run<LoraType> weights[kHiddenRuns];
    TS_UNROLL
    for (int run = 0; run < kHiddenRuns; ++run) {
      const u32 column = first + u32(run) * kRowThreads * kRowRun;
      values[run] = read_run<Type>(input + column, run_length(column, shared.width), item.elements.wide);
      weights[run] = read_run<LoraType>(row + column, run_length(column, shared.width), item.elements.wide);
    }
    TS_UNROLL
    for (int k = 0; k < kHiddenRuns * kRun; ++k) {
      sum = fused(value_at<Type>(values[k / kRun], k % kRun), value_at<LoraType>(weights[k / kRun], k % kRun), sum);
    }
  }
  sum = reduce_sum<kSimdWidth>(sum);
  if (thread_index % u32(kSimdWidth) == 0U) sums.of[thread_index / u32(kSimdWidth)] = sum;
  group_barrier();
  sum = reduce_sum<int(kStretchItems)>(sums.of[thread_index % kStretchItems]);
  if (thread_index == 0U) hidden[place] = sum * shared.scale;
}

}  // namespace TS_LANES
}  // namespace tinsmith
