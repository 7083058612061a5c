// The words of block_dialect.h over tensor cores.
//
// A 16-bit operand would round NF4's levels. So each is the sum of two, which fill its word, and meet the same input.
#pragma once

#include "gpu/kernels/matrix_dialect.h"
#include "gpu/kernels/runs.h"

namespace tinsmith {
namespace TS_LANES {

TS_FUNCTION u32 lane_quarter(int lane) { return u32(lane & 3); }
TS_FUNCTION float of_quarter(float value, int quarter, int /*lane*/) { return __shfl_sync(~0U, value, quarter, 4); }

TS_FUNCTION u32 input_token(int lane, int /*run*/) { return u32(lane_row(lane)); }
TS_FUNCTION u32 input_column(int lane, int run) { return (2U * lane_quarter(lane) + u32(run)) * kRowRun; }

template <int Type>
TS_FUNCTION u32 level_operand(float level) {
  if constexpr (Type == kFloat32) return as_bits(level);
  return rounded_pair<Type>(level - value_of<Type>(nearest<Type>(level)), level).words[0];
}

// Of the k-th code in a word. Converting an integer is slow, so the code becomes the last bits of 2^23. In bf16 the
// level fills the upper half of the float, and the lower half is zero.
template <int Type>
TS_FUNCTION u32 int8_operand(u32 codes, int k) {
  constexpr float kLifted = 8388608.0F;
  const float level = as_float(__byte_perm(codes, as_bits(kLifted), 0x7650U + u32(k))) - (kLifted + 128.0F);
  return Type == kFloat16 ? rounded_pair<Type>(0.0F, level).words[0] : as_bits(level);
}

// `weights` are the operands of the lane's upper and lower row.
template <int Type>
TS_FUNCTION void multiply_block(Fragments& sums, const u32 (&weights)[2][2 * kRun], const Run<Type>* inputs) {
  TS_UNROLL
  for (int k = 0; k < 2 * kRun; k += 2) {
    if constexpr (Type == kFloat32) {
      const Left<Type> left = {{{{{weights[0][k], weights[0][k + 1]}}, {{weights[1][k], weights[1][k + 1]}}}}};
      multiply_add<Type>(&sums, left, {{get(inputs[k / kRun], k % kRun), get(inputs[k / kRun], k % kRun + 1)}});
    } else {
      const u32 pair = inputs[k / kRun].words[k % kRun / 2];
      const u32 left[4] = {weights[0][k], weights[1][k], weights[0][k + 1], weights[1][k + 1]};
      const u32 each_twice[2] = {__byte_perm(pair, 0U, 0x1010U), __byte_perm(pair, 0U, 0x3232U)};
      tensor_core<Type>(sums, left, each_twice);
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
