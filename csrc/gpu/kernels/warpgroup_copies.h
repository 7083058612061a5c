// How a group of gpu/kernels/warpgroup_matmul.h copies its operands to group memory.
#pragma once

#include "gpu/kernels/warpgroup_tiles.h"

namespace tinsmith {
namespace TS_LANES {

// What a group reads, and where its tile lies.
struct TileWork {
  const TS_DEVICE uint4* inputs;
  const TS_DEVICE u32* routing;
  const TS_DEVICE u32* quantized;
  const TS_DEVICE uint4* hidden;
  const TS_DEVICE uint4* factor;
  ExpertPairs pairs;
  u32 first_column;
  u32 first_step;
  u32 steps;
  u32 rank;  // 0 if another group adds the adapter
};

TS_FUNCTION u32 pair_in(TileWork work, TS_CONSTANT WarpgroupMatmulShared& shared, u32 row) {
  const RoutingShape shape = {shared.routing.experts, shared.routing.pairs};
  if (row >= work.pairs.count) return kNoRow;
  return shared.routed != 0U ? pair_at(work.routing, shape, work.pairs.first + row) : work.pairs.first + row;
}

template <class Shape>
TS_FUNCTION u32 blocks_of_step(TS_CONSTANT WarpgroupMatmulShared& shared) {
  return Shape::kTransposed != 0 ? 1U : shared.width;
}

// The block in a line of the group's first step. Past the output's last column, any will do.
template <class Shape>
TS_FUNCTION u32 first_block(TileWork work, TS_CONSTANT WarpgroupMatmulShared& shared, u32 line) {
  const u32 across = work.first_column + (Shape::kTransposed != 0 ? line : line / kStepDepth * kStepDepth);
  const u32 column = across < shared.width ? across : 0U;
  const u32 before = work.first_step * blocks_of_step<Shape>(shared);
  if (Shape::kTransposed != 0)
    return before + (work.pairs.expert * shared.width + column) * (shared.depth / kStepDepth);
  const u32 row = work.pairs.expert * shared.depth + line % kStepDepth;
  return before + row * (shared.width / kWeightBlock) + column / kWeightBlock;
}

// What a thread copies in each turn: a chunk of some rows of the input, and half a block of some lines.
template <class Shape>
struct Copies {
  enum : int { kRounds = Shape::kRows * int(kLineChunks) / Shape::kMovers };
  u32 rows[kRounds];
  u32 blocks[Shape::kHalves];
  u32 mover;
};

template <class Shape>
TS_FUNCTION u32 copied_row(int round, u32 mover) {
  return u32(round * Shape::kMovers) / kLineChunks + mover / kLineChunks;
}

// Those of the next step.
template <class Shape>
TS_FUNCTION void copy_codes(TS_GROUP WarpgroupStage<Shape>& stage, TS_THREAD Copies<Shape>& copies, TileWork work,
                            TS_CONSTANT WarpgroupMatmulShared& shared) {
  const u32 side = copies.mover % 2U;
  const TS_DEVICE uint4* codes = reinterpret_cast<const TS_DEVICE uint4*>(work.quantized + kCodesOffset / 4U) + side;
  const TS_DEVICE u32* scaling =
      work.quantized + (side == 0U ? shared.weight.grids_offset : shared.weight.scales_offset) / 4U;
  static_assert(kGroupBlocks == 1U << 5, "a grid's word serves 32 blocks, and a word of scales 4");
  const u32 shift = side == 0U ? 5U : 2U;
  TS_UNROLL
  for (int round = 0; round < Shape::kHalves; ++round) {
    const u32 block = copies.blocks[round];
    start_copy(&stage.codes[copies.mover] + round * Shape::kMovers, codes + u64(block) * 2U, true);
    start_word_copy(&stage.scaling[copies.mover] + round * Shape::kMovers, scaling + (block >> shift));
    copies.blocks[round] += blocks_of_step<Shape>(shared);
  }
}

// A row that the tile lacks is left as it is, since its results are not written.
template <class Shape>
TS_FUNCTION void copy_rows(TS_GROUP WarpgroupStage<Shape>& stage, const TS_THREAD Copies<Shape>& copies,
                           const TS_DEVICE uint4* first, u32 width) {
  TS_GROUP uint4* target = &stage.inputs[chunk_at<Shape>(copies.mover / kLineChunks, copies.mover % kLineChunks)];
  const TS_DEVICE u8* source = reinterpret_cast<const TS_DEVICE u8*>(first + copies.mover % kLineChunks);
  TS_UNROLL
  for (int round = 0; round < Copies<Shape>::kRounds; ++round) {
    const TS_DEVICE uint4* row =
        reinterpret_cast<const TS_DEVICE uint4*>(source + u64(copies.rows[round]) * (2U * width));
    if (copies.rows[round] != kNoRow) start_copy(target + round * Shape::kMovers, row, true);
  }
}

// As the operands of a step. Zeros follow the rank.
template <class Shape>
TS_FUNCTION void copy_adapter(TS_GROUP uint4* inputs, TS_GROUP uint4* weights, TileWork work, u32 width, u32 mover) {
  const u32 chunk = mover % kLineChunks;
  TS_ROLLED
  for (u32 row = mover / kLineChunks; row < work.pairs.count; row += copied_row<Shape>(1, 0U)) {
    start_copy(inputs + chunk_at<Shape>(row, chunk),
               work.hidden + (u64(work.pairs.first + row) * (work.rank / 8U) + chunk), 8U * chunk < work.rank);
  }
  TS_ROLLED
  for (u32 line = mover / kLineChunks; line < u32(Shape::kColumns); line += copied_row<Shape>(1, 0U)) {
    const u32 along = Shape::kTransposed != 0 ? 8U * chunk : line % kStepDepth;
    const u32 column =
        work.first_column + (Shape::kTransposed != 0 ? line : line / kStepDepth * kStepDepth + 8U * chunk);
    const u64 at = Shape::kTransposed != 0 ? u64(column) * work.rank + along : u64(along) * width + column;
    start_copy(weights + chunk_at<Shape>(line, chunk), work.factor + at / 8U, along < work.rank && column < width);
  }
}

// For each turn but the first, in order.
template <class Shape>
TS_FUNCTION void copy_turn(TS_GROUP WarpgroupStage<Shape>& stage, TS_THREAD Copies<Shape>& copies, u32 turn,
                           TileWork work, TS_CONSTANT WarpgroupMatmulShared& shared) {
  if (turn < work.steps) copy_codes(stage, copies, work, shared);
  if (turn <= work.steps)
    copy_rows(stage, copies, work.inputs + (work.first_step + turn - 1U) * kLineChunks, shared.depth);
  end_copies();
}

// For the turns by which the copies lead.
template <class Shape>
TS_FUNCTION Copies<Shape> begin_copies(TS_GROUP WarpgroupScratch<Shape>& scratch, TileWork work,
                                       TS_CONSTANT WarpgroupMatmulShared& shared, u32 mover) {
  Copies<Shape> copies;
  copies.mover = mover;
  TS_UNROLL
  for (int round = 0; round < Shape::kHalves; ++round) {
    copies.blocks[round] = first_block<Shape>(work, shared, (u32(round * Shape::kMovers) + mover) / 2U);
  }
  copy_codes(scratch.stages[0], copies, work, shared);
  if (work.rank != 0U) copy_adapter<Shape>(scratch.stages[0].inputs, scratch.weights[0], work, shared.width, mover);
  end_copies();
  TS_UNROLL
  for (int round = 0; round < Copies<Shape>::kRounds; ++round) {
    const u32 pair = pair_in(work, shared, copied_row<Shape>(round, mover));
    copies.rows[round] = pair == kNoRow || shared.sharing == 1U ? pair : pair / shared.sharing;
  }
  TS_UNROLL
  for (int turn = 1; turn < Shape::kAhead; ++turn) copy_turn(scratch.stages[turn], copies, u32(turn), work, shared);
  return copies;
}

}  // namespace TS_LANES
}  // namespace tinsmith
