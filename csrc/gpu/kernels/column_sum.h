// The scaled sums of columns. A SIMD group shares the rows of one run of columns; of a lone row, a thread does a run.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/column_sum.h"
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type>
TS_FUNCTION void column_sum(const TS_DEVICE Stored<kFloat32>* inputs, const TS_DEVICE float* factors,
                            TS_DEVICE Stored<Type>* outputs, TS_CONSTANT ColumnSumShared& shared,
                            TS_CONSTANT RowSlice& item, u32 group, u32 thread_index) {
  const u32 index = group * kRowThreads + thread_index;
  const u32 run = shared.rows > 1U ? index / u32(kSimdWidth) : index;
  const u32 lane = shared.rows > 1U ? index % u32(kSimdWidth) : 0U;
  const u64 column = (item.first + run) * kRowRun;
  const u32 count = run >= item.count ? 0U : shared.width - column < kRowRun ? u32(shared.width - column) : kRowRun;
  const float factor = shared.scaled != 0U ? factors[0] : 1.0F;
  float sums[kRun];
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) sums[k] = 0.0F;
  for (u32 row = lane; row < shared.rows; row += u32(kSimdWidth)) {
    const Run<kFloat32> input = read_run<kFloat32>(inputs + row * shared.width + column, count, item.wide);
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) sums[k] += value_at<kFloat32>(input, k);
  }
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) {
    if (shared.rows > 1U) sums[k] = reduce_sum<kSimdWidth>(sums[k]);
    sums[k] *= factor;
  }
  if (lane == 0U) write_run<Type>(outputs + column, count, item.wide, run_of<Type>(sums));
}

}  // namespace TS_LANES
}  // namespace tinsmith
