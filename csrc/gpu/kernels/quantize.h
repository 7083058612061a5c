// Quantizes a weight. A thread does a block, and so a SIMD group does a group of blocks.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/quantize.h"
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

static_assert(kGroupBlocks == u32(kSimdWidth), "a SIMD group finds the grid");

// The item's rows are blocks of the values.
template <int Type>
TS_FUNCTION void quantize(const TS_DEVICE Stored<Type>* source, TS_DEVICE u32* quantized,
                          TS_CONSTANT QuantizeShared& shared, TS_CONSTANT RowSlice& item, u32 group, u32 thread_index) {
  const u32 index = group * kRowThreads + thread_index;
  const u64 first = (item.first + index) * kWeightBlock;
  const u64 left = index < item.count ? shared.count - first : u64(0);
  const u32 count = left < kWeightBlock ? u32(left) : kWeightBlock;
  float values[kWeightBlock];
  TS_ROLLED
  for (u32 start = 0; start < kWeightBlock; start += kRowRun) {
    const Run<Type> run = read_run<Type>(source + first + start, run_length(start, count), item.wide);
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) values[start + u32(k)] = value_at<Type>(run, k);
  }
  const u32 peak = block_peak(values);
  const u32 least = reduce_min_signed<kSimdWidth>(peak_unless_zero(peak));
  const u32 grid = grid_between(least, reduce_max_signed<kSimdWidth>(peak));
  if (count != 0U) {
    const u64 block = shared.first_block + item.first + index;
    const u32 bits = u32(shared.bits);
    const u32 scale = choose_scale(values, peak, grid, bits);
    const float inverse = inverse_scale(grid, scale);
    const u32 words = kWeightBlock * bits / 32U;
    TS_ROLLED
    for (u32 word = 0; word < words; ++word) {
      quantized[kCodesOffset / 4U + block * words + word] = word_of_codes(values, word, inverse, bits);
    }
    reinterpret_cast<TS_DEVICE u8*>(quantized)[shared.shape.scales_offset + block] = u8(scale);
    if (index % kGroupBlocks == 0U) quantized[shared.shape.grids_offset / 4U + block / kGroupBlocks] = grid;
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
