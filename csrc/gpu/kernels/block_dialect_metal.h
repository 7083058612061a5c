// The words of block_dialect.h over simdgroup_matrix, whose operands are floats.
//
// The order of a sum's terms is free. In the k-th product, a fragment's eight columns are the k-th elements of the
// block's eight runs. So each lane has whole runs of both operands, and none changes lanes.
#pragma once

#include "gpu/kernels/matrix_dialect.h"
#include "gpu/kernels/quarters.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR bool kSpareRegisters = false;

TS_FUNCTION u32 lane_quarter(int lane) { return u32(lane_column(lane) / 2); }

TS_FUNCTION float of_quarter(float value, int quarter, int lane) {
  return metal::simd_shuffle(value, ushort((lane & ~(1 | kRowPartner)) | quarter % 2 | quarter / 2 * kRowPartner));
}

TS_FUNCTION InputRun input_run(int lane, int run) {
  const InputRun place = {u32(lane_column(lane) + run), u32(lane_row(lane)) * kRowRun};
  return place;
}

template <int Type, int Bits>
struct BlockLevels {
  LevelTable table;
};

template <int Type, int Bits>
TS_FUNCTION void fill_block_levels(TS_GROUP BlockLevels<Type, Bits>& levels, u32 thread_index) {
  if (thread_index < u32(kNf4Count)) levels.table.levels[thread_index] = kNf4Levels[thread_index];
}

// `rows` are the lane's upper and lower one.
template <int Type, int Bits, int Count>
TS_FUNCTION void multiply_block(TS_THREAD Fragments* products, const TS_THREAD Quarter<Bits>* rows,
                                const TS_THREAD Run<Type>* inputs, TS_GROUP BlockLevels<Type, Bits>& levels,
                                int /*lane*/) {
  TS_UNROLL
  for (int step = 0; step < 2 * kRun; ++step) {
    const int row = step % 2;
    const int k = step / 2;
    const float weights[2] = {level_at(rows[row], k, levels.table), level_at(rows[row], kRun + k, levels.table)};
    metal::simdgroup_float8x8 left = as_matrix(weights);
    TS_UNROLL
    for (int index = 0; index < Count; ++index) {
      const float values[2] = {operand_value<Type>(get(inputs[2 * index], k)),
                               operand_value<Type>(get(inputs[2 * index + 1], k))};
      metal::simdgroup_float8x8 right = as_matrix(values);
      metal::simdgroup_float8x8 sum = as_matrix(products[index].at[row]);
      metal::simdgroup_multiply_accumulate(sum, left, right, sum);
      products[index].at[row][0] = sum.thread_elements()[0];
      products[index].at[row][1] = sum.thread_elements()[1];
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
