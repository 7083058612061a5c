// A compensated sum. A thread does one run of kRowRun neighbouring elements.
#pragma once

#include "gpu/kernels/runs.h"
// This is written over the lanes above.
#include "core/accumulate.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type>
TS_FUNCTION void accumulate(TS_DEVICE Stored<Type>* totals, TS_DEVICE u8* residuals,
                            const TS_DEVICE Stored<Type>* terms, TS_CONSTANT AccumulateShared& shared,
                            TS_CONSTANT RowSlice& item, u32 group, u32 thread_index) {
  const u32 run = group * kRowThreads + thread_index;
  if (run >= item.count) return;
  const u64 first = (item.first + run) * kRowRun;
  const u32 count = shared.count - first < kRowRun ? u32(shared.count - first) : kRowRun;
  const Run<Type> total = read_run<Type>(totals + first, count, item.wide);
  const Run<Type> term = read_run<Type>(terms + first, count, item.wide);
  Run<Type> sums = empty_run<Type>();
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) {
    if (u32(k) < count) {
      const u32 sum = accumulated(get(total, k), u32(residuals[first + u32(k)]), get(term, k));
      put(sums, k, sum >> kResidualBits);
      residuals[first + u32(k)] = u8(sum);
    }
  }
  write_run<Type>(totals + first, count, item.wide, sums);
}

}  // namespace TS_LANES
}  // namespace tinsmith
