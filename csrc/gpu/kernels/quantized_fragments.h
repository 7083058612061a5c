// The matmul of up to 16 tokens with a quantized weight, on the matrix units. Its rows are whole blocks.
//
// A group multiplies kFragmentRows rows at a time. Its SIMD groups take turns at stretches of their columns, so that
// even a small layer has many reads under way, and add their sums at the end in a fixed order. Codes go straight into
// fragments as their levels, and a block's scale multiplies its sum. No token's result depends on the other tokens.
#pragma once

#include "gpu/kernels/block_dialect.h"
#include "gpu/kernels/matmul_addends.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kStretchBlocks = 4;  // so that each lane of a row reads one block's scale
TS_CONSTEXPR u32 kStretchColumns = u32(kStretchBlocks) * kWeightBlock;
TS_CONSTEXPR u32 kTurnColumns = kStretchItems * kStretchColumns;  // a stretch for each SIMD group
static_assert(kMostMatmulTokens * kFragmentRows <= kRowThreads, "a thread finishes one output");

template <int Type, int Bits, int Count>
struct FragmentScratch {
  BlockLevels<Type, Bits> levels;
  float sums[kStretchItems][Count * int(kFragmentTokens)][kFragmentRows + 4U];  // padded, so that stores share no bank
};

// What a lane reads of a stretch of its two rows, before it waits for any of it.
template <int Type, int Bits, int Count>
struct Stretch {
  enum : int { kHasInputs = kSpareRegisters && Type != kFloat32 && Count == 1 ? 1 : 0 };
  Quarter<Bits> weights[kStretchBlocks][2];
  u32 grids[2];
  u32 scales[2];
  Run<Type> inputs[kHasInputs != 0 ? kStretchBlocks : 1][2 * Count];  // or else each block's in turn
};

// Of the block that begins at `column`. Inputs and weights are zero past their ends.
template <int Type, int Count>
TS_FUNCTION void read_inputs(TS_THREAD Run<Type>* runs, const TS_DEVICE Stored<Type>* inputs,
                             TS_CONSTANT QuantizedMatmulShared& shared, u32 column, int lane) {
  TS_UNROLL
  for (int k = 0; k < 2 * Count; ++k) {
    const InputRun place = input_run(lane, k % 2);
    const u32 token = u32(k / 2) * kFragmentTokens + place.token;
    clear(runs[k]);
    if (token < shared.tokens && column < shared.columns) {
      load_runs(runs[k], inputs + u64(token) * shared.columns + column + place.column, 0U);
    }
  }
}

// Of the kFragmentRows rows from `first_row` on. Past the dispatch's last row, that one repeats.
template <int Type, int Bits, int Count>
TS_FUNCTION void read_stretch(TS_THREAD Stretch<Type, Bits, Count>& read, const TS_DEVICE Stored<Type>* inputs,
                              const TS_DEVICE u32* weight, TS_CONSTANT QuantizedMatmulShared& shared,
                              TS_CONSTANT QuantizedMatmulItem& item, u32 first_row, u32 column, int lane) {
  using Unit = typename Quarter<Bits>::Unit;
  const u32 quarter = lane_quarter(lane);
  u64 starts[2];
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    const u32 wanted = first_row + u32(8 * row + lane_row(lane));
    starts[row] = (item.rows.first + min_signed(wanted, item.rows.count - 1U)) * shared.columns;
    const TS_DEVICE Unit* units = reinterpret_cast<const TS_DEVICE Unit*>(codes_at<Bits>(weight, starts[row] + column));
    TS_UNROLL
    for (int block = 0; block < kStretchBlocks; ++block) {
      clear(read.weights[block][row].codes);
      if (column + u32(block) * kWeightBlock < shared.columns) {
        load_runs(read.weights[block][row].codes, units + quarter * kRowRun + u32(block) * 4U * kRowRun, 0U);
      }
    }
  }
  // Any scale will do past the end, where it meets zeros.
  const u32 scaled = column + quarter * kWeightBlock < shared.columns ? column + quarter * kWeightBlock : 0U;
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    read.grids[row] = grid_at(weight, item.shape, starts[row] + scaled);
    read.scales[row] = scale_at(weight, item.shape, starts[row] + scaled);
  }
  TS_UNROLL
  for (int block = 0; block < kStretchBlocks * Stretch<Type, Bits, Count>::kHasInputs; ++block) {
    read_inputs<Type, Count>(read.inputs[block], inputs, shared, column + u32(block) * kWeightBlock, lane);
  }
}

template <int Type, int Bits, int Count>
TS_FUNCTION void add_stretch(TS_THREAD Fragments* sums, TS_THREAD Stretch<Type, Bits, Count>& read,
                             const TS_DEVICE Stored<Type>* inputs, TS_CONSTANT QuantizedMatmulShared& shared,
                             u32 column, int lane, TS_GROUP BlockLevels<Type, Bits>& levels) {
  const int has_inputs = Stretch<Type, Bits, Count>::kHasInputs;
  const float factors[2] = {block_factor<Bits>(read.grids[0], read.scales[0]),
                            block_factor<Bits>(read.grids[1], read.scales[1])};
  TS_UNROLL
  for (int block = 0; block < kStretchBlocks; ++block) {
    if (has_inputs == 0) {
      read_inputs<Type, Count>(read.inputs[0], inputs, shared, column + u32(block) * kWeightBlock, lane);
    }
    Fragments products[Count] = {};
    multiply_block<Type, Bits, Count>(products, read.weights[block], read.inputs[block * has_inputs], levels, lane);
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float factor = of_quarter(factors[row], block, lane);
      TS_UNROLL
      for (int k = 0; k < 2 * Count; ++k) {
        sums[k / 2].at[row][k % 2] = fused(products[k / 2].at[row][k % 2], factor, sums[k / 2].at[row][k % 2]);
      }
    }
  }
}

// For up to `Count` fragments of tokens.
template <int Type, int Bits, int Count>
TS_FUNCTION void quantized_fragments(const TS_DEVICE Stored<Type>* inputs, const TS_DEVICE u32* weight,
                                     const TS_DEVICE Stored<Type>* biases, const TS_DEVICE u32* hidden,
                                     const TS_DEVICE u8* lora_b, TS_DEVICE Stored<Type>* outputs,
                                     TS_CONSTANT QuantizedMatmulShared& shared, TS_CONSTANT QuantizedMatmulItem& item,
                                     TS_GROUP FragmentScratch<Type, Bits, Count>& scratch, u32 group,
                                     u32 thread_index) {
  const int lane = int(thread_index % u32(kSimdWidth));
  const u32 simd_group = thread_index / u32(kSimdWidth);
  const u32 own_column = simd_group * kStretchColumns;
  const u32 first_row = group * shared.group_rows;
  const u32 end_row = item.rows.count - first_row < shared.group_rows ? item.rows.count : first_row + shared.group_rows;
  Stretch<Type, Bits, Count> read;
  read_stretch(read, inputs, weight, shared, item, first_row, own_column, lane);
  // While that arrives.
  if (Bits == kNf4Bits) fill_block_levels(scratch.levels, thread_index);

  // With a test at its top, CUDA's compiler would put off the reads above until here.
  u32 row = first_row;
  TS_ROLLED
  do {
    const u32 own_row = thread_index % kFragmentRows;
    const AddendPart own = {thread_index / kFragmentRows, item.rows.first + row + own_row, 0U, 1U};
    const bool finishes = own.token < shared.tokens && row + own_row < end_row;
    float total = finishes ? addend_part<Type>(biases, hidden, lora_b, item, own) : 0.0F;
    group_barrier();  // the levels are there, and the last sums have been read

    Fragments sums[Count] = {};
    TS_ROLLED
    for (u32 column = own_column; column < shared.columns; column += kTurnColumns) {
      const bool is_last = shared.columns - column <= kTurnColumns;
      const u32 next_row = is_last ? row + kFragmentRows : row;
      const u32 next_column = is_last ? own_column : column + kTurnColumns;
      add_stretch(sums, read, inputs, shared, column, lane, scratch.levels);
      if (next_row < end_row) read_stretch(read, inputs, weight, shared, item, next_row, next_column, lane);
    }

    TS_UNROLL
    for (int k = 0; k < 4 * Count; ++k) {
      const int token = k / 4 * int(kFragmentTokens) + lane_column(lane) + k % 2;
      scratch.sums[simd_group][token][k % 4 / 2 * 8 + lane_row(lane)] = sums[k / 4].at[k % 4 / 2][k % 2];
    }
    group_barrier();
    if (finishes) {
      TS_UNROLL
      for (u32 other = 0; other < kStretchItems; ++other) total += scratch.sums[other][own.token][own_row];
      outputs[own.token * item.shape.rows + own.row] = Stored<Type>(nearest<Type>(total));
    }
    row += kFragmentRows;
  } while (row < end_row);
}

}  // namespace TS_LANES
}  // namespace tinsmith
