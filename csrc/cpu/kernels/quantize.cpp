// Quantizes a range of groups. A group is transposed first, so that each lane holds a block.
#include "cpu/kernels/rows.h"

#include "core/quantize.h"
#include "core/reduce.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr u64 kGroupVectors = kGroupBlocks / kWidth;

using Blocks = F32[kWeightBlock];

// Past `count`, values are zero.
template <int Type>
void transpose(Blocks& blocks, const Stored<Type>* source, u64 first, u64 count) {
  u32 staged[kWeightBlock][kWidth] = {};
  for (u64 lane = 0; lane < kWidth; ++lane) {
    const u64 start = first + lane * kWeightBlock;
    const u64 length = start >= count ? 0 : count - start < kWeightBlock ? count - start : kWeightBlock;
    for (u64 k = 0; k < length; ++k) staged[k][lane] = read<Stored<Type>>(source + start + k);
  }
  for (u64 k = 0; k < kWeightBlock; ++k) blocks[k] = value_of<Type>(load(staged[k]));
}

// Writes the first `lanes` of the blocks.
void encode(const QuantizedWeight& weight, u64 first_block, u64 lanes, const Blocks& blocks, U32 peaks, U32 grid) {
  auto* const bytes = static_cast<u8*>(weight.handle);
  const auto bits = static_cast<u32>(weight.bits);
  const u64 words = kWeightBlock * bits / 32;
  const U32 scales = choose_scale(blocks, peaks, grid, bits);
  const F32 inverses = inverse_scale(grid, scales);
  for (u32 word = 0; word < words; ++word) {
    const U32 codes = word_of_codes(blocks, word, inverses, bits);
    for (u64 lane = 0; lane < lanes; ++lane) {
      write<u32>(bytes + kCodesOffset + ((first_block + lane) * words + word) * sizeof(u32), codes[lane]);
    }
  }
  for (u64 lane = 0; lane < lanes; ++lane) {
    bytes[weight.shape.scales_offset + first_block + lane] = static_cast<u8>(scales[lane]);
  }
}

template <int Type>
void quantize_group(const QuantizeCall& call, u64 index) {
  const u64 count = call.values.count - index * kGroupWeights;
  const u64 group = call.first_group + index;
  Blocks blocks[kGroupVectors];
  U32 peaks[kGroupVectors];
  U32 least = peak_unless_zero(splat(0U));
  U32 greatest = splat(0U);
  for (u64 part = 0; part < kGroupVectors; ++part) {
    transpose<Type>(blocks[part], elements_of<Type>(call.values) + index * kGroupWeights, part * kWidth * kWeightBlock,
                    count);
    peaks[part] = block_peak(blocks[part]);
    least = min_signed(least, peak_unless_zero(peaks[part]));
    greatest = max_signed(greatest, peaks[part]);
  }
  const U32 grid = grid_between(reduce_min_signed<kWidth>(least), reduce_max_signed<kWidth>(greatest));
  write<u32>(static_cast<u8*>(call.weight.handle) + call.weight.shape.grids_offset + group * sizeof(u32), grid[0]);
  const u64 block_count = (count + kWeightBlock - 1) / kWeightBlock;
  for (u64 part = 0; part < kGroupVectors && part * kWidth < block_count; ++part) {
    const u64 left = block_count - part * kWidth;
    encode(call.weight, group * kGroupBlocks + part * kWidth, left < kWidth ? left : kWidth, blocks[part], peaks[part],
           grid);
  }
}

}  // namespace

template <>
void cpu_kernel(const QuantizeCall& call, u64 begin, u64 end) {
  with_type(call.values.type, [&]<int Type>() {
    for (u64 group = begin; group < end; ++group) quantize_group<Type>(call, group);
  });
}

}  // namespace tinsmith::TS_LANES
