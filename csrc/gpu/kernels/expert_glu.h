// The experts' gated linear unit and its backward pass. A thread does one run of outputs, from two runs of inputs.
#pragma once

#include "gpu/kernels/runs.h"
// This is written over the lanes above.
#include "core/expert_glu.h"

namespace tinsmith {
namespace TS_LANES {

struct GluRuns {
  u64 output;
  u32 count;
  u64 inputs[2];
  u32 counts[2];
};

// Past the item's end the runs are empty.
TS_FUNCTION GluRuns glu_runs(TS_CONSTANT ExpertGluShared& shared, TS_CONSTANT RowSlice& item, u32 index) {
  const u32 runs = (shared.width + kRowRun - 1U) / kRowRun;
  const u64 first = (item.first + index / runs) * shared.width;
  const u32 column = index % runs * kRowRun;
  GluRuns places;
  places.output = first + column;
  places.count = index / runs < item.count ? run_length(column, shared.width) : 0U;
  TS_UNROLL
  for (u32 part = 0; part < 2U; ++part) {
    const bool interleaved = shared.interleaved != 0U;
    places.inputs[part] = 2U * first + (interleaved ? 2U * column + part * kRowRun : column + part * shared.width);
    places.counts[part] = interleaved ? run_length(part * kRowRun, 2U * places.count) : places.count;
  }
  return places;
}

// The k-th gate (`part` 0) or up (1) in a thread's two runs.
template <int Type>
TS_FUNCTION float glu_input(const TS_THREAD Run<Type>* inputs, int part, int k, u32 interleaved) {
  const int place = 2 * k + part;
  return value_of<Type>(interleaved != 0U ? get(inputs[place / kRun], place % kRun) : get(inputs[part], k));
}

template <int Type>
TS_FUNCTION void expert_glu(const TS_DEVICE Stored<Type>* gate_up, TS_DEVICE Stored<Type>* outputs,
                            TS_CONSTANT ExpertGluShared& shared, TS_CONSTANT RowSlice& item, u32 group,
                            u32 thread_index) {
  const GluRuns places = glu_runs(shared, item, group * kRowThreads + thread_index);
  const Run<Type> inputs[2] = {read_run<Type>(gate_up + places.inputs[0], places.counts[0], item.wide),
                               read_run<Type>(gate_up + places.inputs[1], places.counts[1], item.wide)};
  float products[kRun];
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) {
    products[k] = clamped_glu(glu_input<Type>(inputs, 0, k, shared.interleaved),
                              glu_input<Type>(inputs, 1, k, shared.interleaved), shared);
  }
  write_run<Type>(outputs + places.output, places.count, item.wide, run_of<Type>(products));
}

template <int Type>
TS_FUNCTION void expert_glu_backward(const TS_DEVICE Stored<Type>* gate_up, const TS_DEVICE Stored<Type>* grad_output,
                                     TS_DEVICE Stored<Type>* outputs, TS_CONSTANT ExpertGluShared& shared,
                                     TS_CONSTANT RowSlice& item, u32 group, u32 thread_index) {
  const GluRuns places = glu_runs(shared, item, group * kRowThreads + thread_index);
  const Run<Type> inputs[2] = {read_run<Type>(gate_up + places.inputs[0], places.counts[0], item.wide),
                               read_run<Type>(gate_up + places.inputs[1], places.counts[1], item.wide)};
  const Run<Type> gradient = read_run<Type>(grad_output + places.output, places.count, item.wide);
  float gradients[2][kRun];
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) {
    const GluGradients both =
        clamped_glu_gradients(value_at<Type>(gradient, k), glu_input<Type>(inputs, 0, k, shared.interleaved),
                              glu_input<Type>(inputs, 1, k, shared.interleaved), shared);
    gradients[0][k] = both.gate;
    gradients[1][k] = both.up;
  }
  TS_UNROLL
  for (int part = 0; part < 2; ++part) {
    float values[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      values[k] = shared.interleaved != 0U ? gradients[k % 2][(part * kRun + k) / 2] : gradients[part][k];
    }
    write_run<Type>(outputs + places.inputs[part], places.counts[part], item.wide, run_of<Type>(values));
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
