// The experts' matmul when few pairs share an expert, as in decoding. A SIMD group multiplies one pair's input with
// kMatmulRows rows of its expert. In the sorted order, pairs that do share one find its rows in the cache.
#pragma once

#include "gpu/kernels/quantized_matmul.h"
// This is written over the lanes above.
#include "core/expert_matmul.h"

namespace tinsmith {
namespace TS_LANES {

// As add_rows, for a plain weight.
template <int Type>
TS_FUNCTION void add_plain_rows(TS_THREAD float* sums, const TS_DEVICE Stored<Type>* input,
                                const TS_DEVICE Stored<Type>* weights, const TS_THREAD u64* starts, u32 width, u32 wide,
                                u32 lane) {
  for (u32 column = lane * kRowRun; column < width; column += u32(kSimdWidth) * kRowRun) {
    const u32 count = run_length(column, width);
    const Run<Type> values = read_run<Type>(input + column, count, wide);
    TS_UNROLL
    for (u32 row = 0; row < kMatmulRows; ++row) {
      const Run<Type> run = read_run<Type>(weights + starts[row] + column, count, wide);
      TS_UNROLL
      for (int k = 0; k < kRun; ++k) sums[row] = fused(value_at<Type>(run, k), value_at<Type>(values, k), sums[row]);
    }
  }
}

// The item's rows are places in the sorted order.
template <int Type, int Bits>
TS_FUNCTION void expert_matvec(const TS_DEVICE Stored<Type>* inputs, const TS_DEVICE u32* routing,
                               const TS_DEVICE u8* weights, const TS_DEVICE Stored<Type>* biases,
                               TS_DEVICE Stored<Type>* outputs, TS_CONSTANT ExpertMatmulShared& shared,
                               TS_CONSTANT RowSlice& item, TS_GROUP LevelTable& table, u32 group, u32 thread_index) {
  fill_levels<Bits>(table, thread_index);
  const RoutingShape shape = {shared.routing.experts, shared.routing.pairs};
  const u32 width = shared.output.width;
  const u32 place = u32(item.first) + group % item.count;
  const u32 first_row = (group / item.count * kRowThreads + thread_index) / u32(kSimdWidth) * kMatmulRows;
  const u32 lane = thread_index % u32(kSimdWidth);
  const u32 pair = pair_at(routing, shape, place);
  const u32 expert = find_expert(routing, shape, place, 1U, 0U);
  const bool has_expert = expert < shape.experts;
  const u32 depth = has_expert && first_row < width ? shared.input.width : 0U;
  const TS_DEVICE Stored<Type>* input = inputs + u64(pair / shared.input.pairs) * shared.input.width;
  const u32 wide = shared.wide_weight & shared.input.wide;
  u64 starts[kMatmulRows];
  float sums[kMatmulRows];
  TS_UNROLL
  for (u32 row = 0; row < kMatmulRows; ++row) {
    starts[row] = u64(expert * width + (first_row + row < width ? first_row + row : first_row)) * shared.input.width;
    sums[row] = 0.0F;
  }
  if (Bits == kPlainBits) {
    add_plain_rows<Type>(sums, input, reinterpret_cast<const TS_DEVICE Stored<Type>*>(weights), starts, depth, wide,
                         lane);
  } else {
    add_rows<Type, (Bits == kPlainBits ? kInt8Bits : Bits)>(
        sums, input, reinterpret_cast<const TS_DEVICE u32*>(weights), shared.weight, starts, depth, wide, lane, table);
  }
  TS_UNROLL
  for (u32 row = 0; row < kMatmulRows; ++row) {
    const float sum = reduce_sum<kSimdWidth>(sums[row]);
    if (lane == 0U && first_row + row < width) {
      const bool biased = shared.biased != 0U && has_expert;
      const float bias = biased ? value_of<Type>(u32(biases[expert * width + first_row + row])) : 0.0F;
      outputs[u64(pair) * width + first_row + row] = Stored<Type>(nearest<Type>(sum + bias));
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
