// A gated linear unit and its backward pass. A thread starts all its reads before it waits for any.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/glu.h"

namespace tinsmith {
namespace TS_LANES {

struct GluPlace {
  u64 row;
  u64 column;
  u32 count;
};

TS_FUNCTION GluPlace glu_place(TS_CONSTANT GluItem& item, u32 group, u32 thread_index, u32 turn) {
  const u32 run = (group * kGluRuns + turn) * kRowThreads + thread_index;
  const u32 row = run / item.runs;
  const u32 column = (run - row * item.runs) * kRowRun;
  const GluPlace place = {item.rows.first + row, item.first_column + column,
                          row < item.rows.count ? run_length(column, item.columns) : 0U};
  return place;
}

template <int Type>
TS_FUNCTION Run<Type> read_at(const TS_DEVICE Stored<Type>* tensor, u64 stride, GluPlace place, u32 wide) {
  return read_run<Type>(tensor + place.row * stride + place.column, place.count, wide);
}

template <int Type>
TS_FUNCTION void write_at(TS_DEVICE Stored<Type>* tensor, u64 stride, GluPlace place, u32 wide,
                          const TS_THREAD float* values) {
  write_run<Type>(tensor + place.row * stride + place.column, place.count, wide, run_of<Type>(values));
}

template <int Type>
TS_FUNCTION void glu(const TS_DEVICE Stored<Type>* gates, const TS_DEVICE Stored<Type>* ups,
                     TS_DEVICE Stored<Type>* outputs, TS_CONSTANT GluShared& shared, TS_CONSTANT GluItem& item,
                     u32 group, u32 thread_index) {
  GluPlace places[kGluRuns];
  Run<Type> gate[kGluRuns];
  Run<Type> up[kGluRuns];
  TS_UNROLL
  for (u32 turn = 0; turn < kGluRuns; ++turn) {
    places[turn] = glu_place(item, group, thread_index, turn);
    gate[turn] = read_at<Type>(gates, shared.gate_stride, places[turn], item.rows.wide);
    up[turn] = read_at<Type>(ups, shared.up_stride, places[turn], item.rows.wide);
  }
  TS_UNROLL
  for (u32 turn = 0; turn < kGluRuns; ++turn) {
    float products[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      products[k] = gated(value_at<Type>(gate[turn], k), value_at<Type>(up[turn], k), shared.linear, shared.cubic);
    }
    write_at<Type>(outputs, shared.width, places[turn], item.rows.wide, products);
  }
}

template <int Type>
TS_FUNCTION void glu_backward(const TS_DEVICE Stored<Type>* gates, const TS_DEVICE Stored<Type>* ups,
                              const TS_DEVICE Stored<Type>* grad_output, TS_DEVICE Stored<Type>* gate_gradients,
                              TS_DEVICE Stored<Type>* up_gradients, TS_CONSTANT GluShared& shared,
                              TS_CONSTANT GluItem& item, u32 group, u32 thread_index) {
  GluPlace places[kGluRuns];
  Run<Type> gate[kGluRuns];
  Run<Type> up[kGluRuns];
  Run<Type> gradient[kGluRuns];
  TS_UNROLL
  for (u32 turn = 0; turn < kGluRuns; ++turn) {
    places[turn] = glu_place(item, group, thread_index, turn);
    gate[turn] = read_at<Type>(gates, shared.gate_stride, places[turn], item.rows.wide);
    up[turn] = read_at<Type>(ups, shared.up_stride, places[turn], item.rows.wide);
    gradient[turn] = read_at<Type>(grad_output, shared.gradient_stride, places[turn], item.rows.wide);
  }
  TS_UNROLL
  for (u32 turn = 0; turn < kGluRuns; ++turn) {
    float for_gate[kRun];
    float for_up[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      const GluGradients gradients = glu_gradients(value_at<Type>(gradient[turn], k), value_at<Type>(gate[turn], k),
                                                   value_at<Type>(up[turn], k), shared.linear, shared.cubic);
      for_gate[k] = gradients.gate;
      for_up[k] = gradients.up;
    }
    write_at<Type>(gate_gradients, shared.width, places[turn], item.rows.wide, for_gate);
    write_at<Type>(up_gradients, shared.width, places[turn], item.rows.wide, for_up);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
