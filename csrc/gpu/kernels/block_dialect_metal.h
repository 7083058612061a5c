// The words of block_dialect.h over simdgroup_matrix, whose operands are floats.
//
// The order of a sum's terms is free. In the k-th product, a fragment's eight columns are the k-th elements of the
// block's eight runs. So each lane has whole runs of both operands, and none changes lanes.
#pragma once

#include "gpu/kernels/matrix_dialect.h"
#include "gpu/kernels/runs.h"

namespace tinsmith {
namespace TS_LANES {

TS_FUNCTION u32 lane_quarter(int lane) { return u32(lane_column(lane) / 2); }

TS_FUNCTION float of_quarter(float value, int quarter, int lane) {
  return metal::simd_shuffle(value, ushort((lane & ~(1 | kRowPartner)) | quarter % 2 | quarter / 2 * kRowPartner));
}

TS_FUNCTION u32 input_token(int lane, int run) { return u32(lane_column(lane) + run); }
TS_FUNCTION u32 input_column(int lane, int /*run*/) { return u32(lane_row(lane)) * kRowRun; }

template <int Type>
TS_FUNCTION u32 level_operand(float level) {
  return as_bits(level);
}

// Of the k-th code in a word.
template <int Type>
TS_FUNCTION u32 int8_operand(u32 codes, int k) {
  return as_bits(float(codes >> (8 * k) & 0xffU) - 128.0F);
}

// `weights` are the operands of the lane's upper and lower row.
template <int Type>
TS_FUNCTION void multiply_block(TS_THREAD Fragments& sums, const TS_THREAD u32 (&weights)[2][2 * kRun],
                                const TS_THREAD Run<Type>* inputs) {
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    metal::simdgroup_float8x8 sum = as_matrix(sums.at[row]);
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      const float levels[2] = {as_float(weights[row][k]), as_float(weights[row][kRun + k])};
      const float values[2] = {operand_value<Type>(get(inputs[0], k)), operand_value<Type>(get(inputs[1], k))};
      metal::simdgroup_float8x8 left = as_matrix(levels);
      metal::simdgroup_float8x8 right = as_matrix(values);
      metal::simdgroup_multiply_accumulate(sum, left, right, sum);
    }
    sums.at[row][0] = sum.thread_elements()[0];
    sums.at[row][1] = sum.thread_elements()[1];
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
