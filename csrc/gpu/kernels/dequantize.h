// Dequantizes a rectangle of a weight. A thread starts all its reads before it waits for any.
#pragma once

#include "gpu/kernels/quantized_blocks.h"

namespace tinsmith {
namespace TS_LANES {

struct DequantizeRun {
  u64 source;
  u64 target;
  u32 count;
};

// Past the item's end the run is empty, and its source is one that can be read.
TS_FUNCTION DequantizeRun dequantize_run(TS_CONSTANT DequantizeShared& shared, TS_CONSTANT DequantizeItem& item,
                                         u32 index) {
  const u32 row = item.rows.count == 1U ? u32(index >= item.runs) : index / item.runs;
  const u32 column = (index - row * item.runs) * kRowRun;
  const bool inside = row < item.rows.count;
  const u64 source = shared.first + (item.rows.first + row) * shared.shape.columns + item.first_column + column;
  const DequantizeRun run = {inside ? source : u64(0),
                             (item.rows.first + row) * shared.width + item.first_column + column,
                             inside ? run_length(column, item.columns) : 0U};
  return run;
}

template <int Type, int Bits>
TS_FUNCTION void dequantize(const TS_DEVICE u32* quantized, TS_DEVICE Stored<Type>* outputs,
                            TS_CONSTANT DequantizeShared& shared, TS_CONSTANT DequantizeItem& item,
                            TS_GROUP LevelTable& table, u32 group, u32 thread_index) {
  fill_levels<Bits>(table, thread_index);
  const u32 first = group * kDequantizeRuns * kRowThreads + thread_index;
  if (shared.in_step == 0U) {
    TS_ROLLED
    for (u32 turn = 0; turn < kDequantizeRuns; ++turn) {
      const DequantizeRun run = dequantize_run(shared, item, first + turn * kRowThreads);
      TS_ROLLED
      for (u32 k = 0; k < run.count; ++k) {
        const float weight = weight_at<Bits>(quantized, shared.shape, run.source + k, table);
        outputs[run.target + k] = Stored<Type>(nearest<Type>(weight));
      }
    }
    return;
  }
  const u32 per_word = u32(32 / Bits);
  DequantizeRun runs[kDequantizeRuns];
  u32 words[kDequantizeRuns][Bits / 4];
  float factors[kDequantizeRuns];
  TS_UNROLL
  for (u32 turn = 0; turn < kDequantizeRuns; ++turn) {
    runs[turn] = dequantize_run(shared, item, first + turn * kRowThreads);
    TS_UNROLL
    for (int word = 0; word < Bits / 4; ++word) words[turn][word] = codes_at<Bits>(quantized, runs[turn].source)[word];
    factors[turn] = factor_at<Bits>(quantized, shared.shape, runs[turn].source);
  }
  TS_UNROLL
  for (u32 turn = 0; turn < kDequantizeRuns; ++turn) {
    float weights[kRun];
    TS_UNROLL
    for (u32 k = 0; k < kRowRun; ++k) {
      weights[k] = level_in<Bits>(words[turn][k / per_word], k % per_word, table) * factors[turn];
    }
    write_run<Type>(outputs + runs[turn].target, runs[turn].count, item.rows.wide, run_of<Type>(weights));
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
