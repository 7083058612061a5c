// The matmul of up to 16 tokens with a quantized weight, on the matrix units. The rows must be whole blocks.
//
// A group multiplies kFragmentRows rows. Its SIMD groups take turns at stretches of their columns, so that even a small
// layer has many reads under way, and add their sums at the end in a fixed order. Codes go straight into fragments as
// their levels, and a block's scale multiplies its sum. No token's result depends on the other tokens.
#pragma once

#include "gpu/kernels/block_dialect.h"
#include "gpu/kernels/matmul_addends.h"
#include "gpu/kernels/quantized_blocks.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kQuarter = int(kWeightBlock) / 4;
TS_CONSTEXPR u32 kStretchColumns = kStretchBlocks * kWeightBlock;
static_assert(kQuarter == 2 * kRun && kStretchBlocks == 4U, "each lane of a row has two runs, and one block's scale");
static_assert(kMostMatmulTokens * kFragmentRows <= kRowThreads, "a thread finishes one output");

template <int Count>
struct FragmentSums {
  float of[kStretchItems][Count * int(kFragmentTokens)][kFragmentRows + 4U];  // padded, so that stores share no bank
  u32 levels[kNf4Count];
};

// A lane's share of a stretch of its two rows.
template <int Bits>
struct StretchCodes {
  using Unit = typename Unsigned<Bits / 4>::Type;  // a run of these is a quarter of a block
  Registers<Unit, kRun> codes[kStretchBlocks][2];
  u32 grids[2];
  u32 scales[2];
};

// `starts` are the rows' first weights. Past their end all is zero.
template <int Bits>
TS_FUNCTION void read_stretch(TS_THREAD StretchCodes<Bits>& read, const TS_DEVICE u32* quantized,
                              TS_CONSTANT QuantizedLayout& shape, const TS_THREAD u64* starts, u32 column,
                              u32 quarter) {
  using Unit = typename StretchCodes<Bits>::Unit;
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    const u64 first = starts[row] + column;
    const TS_DEVICE Unit* units = reinterpret_cast<const TS_DEVICE Unit*>(codes_at<Bits>(quantized, first));
    TS_UNROLL
    for (u32 block = 0; block < kStretchBlocks; ++block) {
      clear(read.codes[block][row]);
      if (column + block * kWeightBlock < u32(shape.columns)) {
        load_runs(read.codes[block][row], units + quarter * kRowRun + block * 4U * kRowRun, 0U);
      }
    }
    const bool inside = column + quarter * kWeightBlock < u32(shape.columns);
    read.grids[row] = inside ? grid_at(quantized, shape, first + quarter * kWeightBlock) : 0U;
    read.scales[row] = inside ? scale_at(quantized, shape, first + quarter * kWeightBlock) : 0U;
  }
}

template <int Type, int Bits, int Count>
TS_FUNCTION void add_stretch(TS_THREAD Fragments* sums, const TS_THREAD StretchCodes<Bits>& read,
                             const TS_DEVICE Stored<Type>* inputs, TS_CONSTANT QuantizedMatmulShared& shared,
                             u32 column, int lane, const TS_GROUP u32* levels) {
  const u32 width = shared.columns;
  const float factors[2] = {block_factor<Bits>(read.grids[0], read.scales[0]),
                            block_factor<Bits>(read.grids[1], read.scales[1])};
  TS_UNROLL
  for (int block = 0; block < int(kStretchBlocks); ++block) {
    const u32 first = column + u32(block) * kWeightBlock;
    u32 weights[2][kQuarter];
    TS_UNROLL
    for (int k = 0; k < 2 * kQuarter; ++k) {
      const u32 codes = read.codes[block][k % 2].words[k / 2 * Bits / 32];
      weights[k % 2][k / 2] =
          Bits == kInt8Bits ? int8_operand<Type>(codes, k / 2 % 4) : levels[codes >> (k / 2 % 8 * kNf4Bits) & 15U];
    }
    const float scales[2] = {of_quarter(factors[0], block, lane), of_quarter(factors[1], block, lane)};
    TS_UNROLL
    for (int index = 0; index < Count; ++index) {
      Run<Type> runs[2];
      TS_UNROLL
      for (int run = 0; run < 2; ++run) {
        const u32 token = u32(index) * kFragmentTokens + input_token(lane, run);
        clear(runs[run]);
        if (token < shared.tokens && first < width) {
          load_runs(runs[run], inputs + u64(token) * width + first + input_column(lane, run), 0U);
        }
      }
      Fragments part = {};
      multiply_block<Type>(part, weights, runs);
      TS_UNROLL
      for (int k = 0; k < 4; ++k) {
        sums[index].at[k / 2][k % 2] = fused(part.at[k / 2][k % 2], scales[k / 2], sums[index].at[k / 2][k % 2]);
      }
    }
  }
}

// For up to `Count` fragments of tokens.
template <int Type, int Bits, int Count>
TS_FUNCTION void quantized_fragments(const TS_DEVICE Stored<Type>* inputs, const TS_DEVICE u32* quantized,
                                     const TS_DEVICE Stored<Type>* biases, const TS_DEVICE u32* hidden,
                                     const TS_DEVICE u8* lora_b, TS_DEVICE Stored<Type>* outputs,
                                     TS_CONSTANT QuantizedMatmulShared& shared, TS_CONSTANT QuantizedMatmulItem& item,
                                     TS_GROUP FragmentSums<Count>& scratch, u32 group, u32 thread_index) {
  const int lane = int(thread_index) % kSimdWidth;
  const u32 simd_group = thread_index / u32(kSimdWidth);
  const u32 width = shared.columns;
  u64 starts[2];
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    const u32 wanted = group * kFragmentRows + u32(8 * row + lane_row(lane));
    starts[row] = (item.rows.first + min_signed(wanted, item.rows.count - 1U)) * width;
  }
  u32 column = simd_group * kStretchColumns;
  StretchCodes<Bits> read;
  read_stretch(read, quantized, item.shape, starts, column, lane_quarter(lane));

  // While those codes arrive.
  const u32 own_row = group * kFragmentRows + thread_index % kFragmentRows;
  const AddendPart own = {thread_index / kFragmentRows, item.rows.first + own_row, 0U, 1U};
  const bool finishes = own.token < shared.tokens && own_row < item.rows.count;
  if (Bits == kNf4Bits && thread_index < u32(kNf4Count)) {
    scratch.levels[thread_index] = level_operand<Type>(kNf4Levels[thread_index]);
  }
  float total = finishes ? addend_part<Type>(biases, hidden, lora_b, item, own) : 0.0F;
  if (Bits == kNf4Bits) group_barrier();

  Fragments sums[Count] = {};
  TS_ROLLED
  while (column < width) {
    add_stretch<Type, Bits, Count>(sums, read, inputs, shared, column, lane, scratch.levels);
    column += kStretchItems * kStretchColumns;
    if (column < width) read_stretch(read, quantized, item.shape, starts, column, lane_quarter(lane));
  }

  TS_UNROLL
  for (int k = 0; k < 4 * Count; ++k) {
    const int token = k / 4 * int(kFragmentTokens) + lane_column(lane) + k % 2;
    scratch.of[simd_group][token][k % 4 / 2 * 8 + lane_row(lane)] = sums[k / 4].at[k % 4 / 2][k % 2];
  }
  group_barrier();
  if (finishes) {
    TS_UNROLL
    for (u32 other = 0; other < kStretchItems; ++other) total += scratch.of[other][own.token][own_row % kFragmentRows];
    outputs[own.token * item.shape.rows + own.row] = Stored<Type>(nearest<Type>(total));
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
