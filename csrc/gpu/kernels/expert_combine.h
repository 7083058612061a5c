// Combines the experts' outputs, and its backward pass. The item's rows are tokens.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/expert_combine.h"
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

// A thread does one run of one token.
template <int Type, int WeightType>
TS_FUNCTION void expert_combine(const TS_DEVICE Stored<Type>* rows, const TS_DEVICE Stored<WeightType>* weights,
                                TS_DEVICE Stored<Type>* outputs, TS_CONSTANT ExpertCombineShared& shared,
                                TS_CONSTANT RowSlice& item, u32 group, u32 thread_index) {
  const u32 runs = (shared.width + kRowRun - 1U) / kRowRun;
  const u32 index = group * kRowThreads + thread_index;
  if (index / runs >= item.count) return;
  const u64 token = item.first + index / runs;
  const u32 column = index % runs * kRowRun;
  const u32 count = run_length(column, shared.width);
  float sums[kRun] = {};
  for (u32 choice = 0; choice < shared.choices; ++choice) {
    const u64 pair = token * shared.choices + choice;
    const Run<Type> run = read_run<Type>(rows + pair * shared.width + column, count, item.wide);
    const float weight = shared.weighted != 0U ? value_of<WeightType>(u32(weights[pair])) : 1.0F;
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) sums[k] = fused(weight, value_at<Type>(run, k), sums[k]);
  }
  write_run<Type>(outputs + token * shared.width + column, count, item.wide, run_of<Type>(sums));
}

// A SIMD group does one pair.
template <int Type, int WeightType>
TS_FUNCTION void expert_combine_backward(const TS_DEVICE Stored<Type>* rows,
                                         const TS_DEVICE Stored<WeightType>* weights,
                                         const TS_DEVICE Stored<Type>* grad_output, TS_DEVICE Stored<Type>* grad_rows,
                                         TS_DEVICE Stored<WeightType>* grad_weights,
                                         TS_CONSTANT ExpertCombineShared& shared, TS_CONSTANT RowSlice& item, u32 group,
                                         u32 thread_index) {
  const u32 index = (group * kRowThreads + thread_index) / u32(kSimdWidth);
  const u32 lane = thread_index % u32(kSimdWidth);
  const bool inside = index / shared.choices < item.count;
  const u64 token = item.first + index / shared.choices;
  const u64 pair = item.first * shared.choices + index;
  const float weight = inside ? value_of<WeightType>(u32(weights[pair])) : 0.0F;
  float sum = 0.0F;
  for (u32 column = lane * kRowRun; inside && column < shared.width; column += u32(kSimdWidth) * kRowRun) {
    const u32 count = run_length(column, shared.width);
    const Run<Type> gradient = read_run<Type>(grad_output + token * shared.width + column, count, item.wide);
    const Run<Type> run = read_run<Type>(rows + pair * shared.width + column, count, item.wide);
    float products[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      sum = fused(value_at<Type>(gradient, k), value_at<Type>(run, k), sum);
      products[k] = value_at<Type>(gradient, k) * weight;
    }
    write_run<Type>(grad_rows + pair * shared.width + column, count, item.wide, run_of<Type>(products));
  }
  sum = reduce_sum<kSimdWidth>(sum);
  if (inside && lane == 0U) grad_weights[pair] = Stored<WeightType>(nearest<WeightType>(sum));
}

}  // namespace TS_LANES
}  // namespace tinsmith
