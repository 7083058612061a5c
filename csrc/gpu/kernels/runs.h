// One run of neighbours in a row, as a thread reads and writes it. At the row's end a run is short, or empty.
#pragma once

#include "gpu/kernels/registers.h"
// These are written over the lanes above.
#include "core/nearest.h"
#include "core/rows.h"

namespace tinsmith {
namespace TS_LANES {

static_assert(kRowRun == u32(kRun), "the host plans with the same runs");

template <int Type>
using Run = Registers<Stored<Type>, kRun>;

TS_FUNCTION u32 run_length(u32 column, u32 width) {
  const u32 left = column < width ? width - column : 0U;
  return left < kRowRun ? left : kRowRun;
}

template <int Type>
TS_FUNCTION Run<Type> empty_run() {
  Run<Type> run;
  clear(run);
  return run;
}

// Elements from `count` on are zero. They are not widened yet, so that a thread can start several reads before it
// waits.
template <int Type>
TS_FUNCTION Run<Type> read_run(const TS_DEVICE Stored<Type>* source, u32 count, u32 wide) {
  Run<Type> run = empty_run<Type>();
  if (wide != 0U && count == kRowRun) {
    load_runs(run, source, 0U);
  } else if (count != 0U) {
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      if (u32(k) < count) put(run, k, u32(source[k]));
    }
  }
  return run;
}

template <int Type>
TS_FUNCTION void write_run(TS_DEVICE Stored<Type>* target, u32 count, u32 wide, Run<Type> run) {
  if (wide != 0U && count == kRowRun) {
    store_runs(target, 0U, run);
  } else if (count != 0U) {
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      if (u32(k) < count) target[k] = Stored<Type>(get(run, k));
    }
  }
}

template <int Type>
TS_FUNCTION float value_at(const TS_THREAD Run<Type>& run, int k) {
  return value_of<Type>(get(run, k));
}

#ifndef TS_CONVERTS_BFLOAT_PAIRS
TS_FUNCTION u32 to_bfloat_pair(float low, float high) { return to_bfloat(low) | to_bfloat(high) << 16; }
#endif

// Rounds kRun values.
template <int Type>
TS_FUNCTION Run<Type> run_of(const TS_THREAD float* values) {
  Run<Type> run = empty_run<Type>();
  TS_UNROLL
  for (int k = 0; k < kRun; k += 2) {
    if (Type == kBFloat16) {
      run.words[k / 2] = to_bfloat_pair(values[k], values[k + 1]);
    } else {
      put(run, k, nearest<Type>(values[k]));
      put(run, k + 1, nearest<Type>(values[k + 1]));
    }
  }
  return run;
}

}  // namespace TS_LANES
}  // namespace tinsmith
