// The grouped matmuls of a mixture of experts. A group does one tile of the output, for one expert.
//
// With two stages, the next step's operands are on their way while this one's are multiplied. A stage is written only
// after the barrier that follows its last reader's work, so one barrier for each step is enough.
#pragma once

#include "gpu/kernels/quantized_tiles.h"
// This is written over the lanes above.
#include "core/expert_matmul.h"

namespace tinsmith {
namespace TS_LANES {

// The rows of those pairs, from the `skipped`-th on, in a tensor in which `sharing` pairs have one row.
template <class Part>
TS_FUNCTION TileRows<Part> routed_rows(const TS_DEVICE u32* routing, RoutingShape shape, ExpertPairs pairs, u32 skipped,
                                       u32 sharing, u32 thread_index) {
  TileRows<Part> rows;
  TS_UNROLL
  for (int round = 0; round < Part::kRounds; ++round) {
    const u32 line = skipped + line_in<Part>(round, thread_index);
    rows.at[round] = line < pairs.count ? pair_at(routing, shape, pairs.first + line) / sharing : kNoRow;
  }
  return rows;
}

// What a group multiplies, and the codes that a thread has read for the next step.
template <class Shape, int Bits>
struct ExpertOperands {
  enum : int { kCodeBits = Bits == kPlainBits ? kInt8Bits : Bits };  // a plain weight's codes are never used
  const TS_DEVICE Stored<Shape::kType>* inputs;
  const TS_DEVICE u8* weights;
  TileRows<typename Shape::LeftTile> rows;
  u32 expert;
  u32 first_column;
  TileCodes<typename Shape::RightTile, kCodeBits> codes;
};

// Starts to bring the step from `inner` on into a stage.
template <class Shape, int Bits>
TS_FUNCTION void start_step(TS_GROUP uint4* stage, TS_THREAD ExpertOperands<Shape, Bits>& operands, u32 inner,
                            TS_CONSTANT ExpertMatmulShared& shared, TS_GROUP LevelTable& table, u32 thread_index) {
  using Part = typename Shape::RightTile;
  const u32 expert_rows = Shape::kRightTransposed != 0 ? shared.output.width : shared.input.width;
  const u32 row = Shape::kRightTransposed != 0 ? operands.first_column : inner;
  const WeightPlace place = {operands.expert * expert_rows + row, expert_rows - row,
                             Shape::kRightTransposed != 0 ? inner : operands.first_column};
  TS_GROUP uint4* right = stage + int(Shape::LeftTile::kChunks);
  const TS_DEVICE u32* quantized = reinterpret_cast<const TS_DEVICE u32*>(operands.weights);
  if (Bits == kPlainBits) {
    read_tile<Part>(right, reinterpret_cast<const TS_DEVICE Stored<Shape::kType>*>(operands.weights),
                    neighbouring_rows<Part>(place.first_row, place.rows, thread_index), u32(shared.weight.columns),
                    shared.wide_weight, place.first_column, thread_index);
  } else if (shared.wide_weight != 0U) {
    read_codes(operands.codes, quantized, shared.weight, place, thread_index);
  } else {
    dequantize_each<Part, ExpertOperands<Shape, Bits>::kCodeBits>(right, quantized, shared.weight, place, table,
                                                                  thread_index);
  }
  read_tile<typename Shape::LeftTile>(stage, operands.inputs, operands.rows, shared.input.width, shared.input.wide,
                                      inner, thread_index);
}

// The item's rows are tiles of pairs.
template <class Shape, int Bits>
TS_FUNCTION void expert_matmul(const TS_DEVICE Stored<Shape::kType>* inputs, const TS_DEVICE u32* routing,
                               const TS_DEVICE u8* weights, const TS_DEVICE Stored<Shape::kType>* biases,
                               TS_DEVICE Stored<Shape::kType>* outputs, TS_CONSTANT ExpertMatmulShared& shared,
                               TS_CONSTANT RowSlice& item, TS_GROUP MatmulScratch<Shape>& scratch, u32 group,
                               u32 thread_index) {
  const RoutingShape shape = {shared.routing.experts, shared.routing.pairs};
  const u32 width = shared.output.width;
  const u32 tiles_across = (width + u32(Shape::kColumns - 1)) / u32(Shape::kColumns);
  const ExpertPairs pairs = tile_pairs(routing, shape, u32(item.first) + group / tiles_across, u32(Shape::kRows));
  if (pairs.count == 0U) return;  // the whole group does
  fill_levels<Bits>(scratch.table, thread_index);

  ExpertOperands<Shape, Bits> operands = {};
  operands.inputs = inputs;
  operands.weights = weights;
  operands.rows = routed_rows<typename Shape::LeftTile>(routing, shape, pairs, 0U, shared.input.pairs, thread_index);
  operands.expert = pairs.expert;
  operands.first_column = group % tiles_across * u32(Shape::kColumns);
  const bool has_expert = pairs.expert < shape.experts;
  const u32 depth = has_expert ? shared.input.width : 0U;
  TS_GROUP uint4* chunks = &scratch.chunks[0];
  TileSums<Shape> sums = {};
  int stage = 0;
  if (Shape::kStages == 2 && has_expert) start_step(chunks, operands, 0U, shared, scratch.table, thread_index);
  for (u32 inner = 0; inner < depth; inner += u32(Shape::kDepth)) {
    if (Shape::kStages == 1) {
      group_barrier();
      start_step(chunks, operands, inner, shared, scratch.table, thread_index);
    }
    if (Bits != kPlainBits && shared.wide_weight != 0U) {
      dequantize_codes(chunks + stage + int(Shape::LeftTile::kChunks), operands.codes, scratch.table, thread_index);
    }
    await_copies();
    group_barrier();
    const int next = (Shape::kStages - 1) * Shape::kStageChunks - stage;
    if (Shape::kStages == 2 && inner + u32(Shape::kDepth) < depth) {
      start_step(chunks + next, operands, inner + u32(Shape::kDepth), shared, scratch.table, thread_index);
    }
    multiply_stage(sums, chunks + stage, pairs.count, thread_index);
    stage = next;
  }

  using Output = typename Shape::OutputTile;
  const u32 biased = shared.biased != 0U && has_expert ? width - operands.first_column : 0U;
  round_sums(chunks, sums, biases + (u64(pairs.expert) * width + operands.first_column), biased, thread_index);
  write_tile<Output>(outputs, chunks, routed_rows<Output>(routing, shape, pairs, 0U, 1U, thread_index), width,
                     shared.output.wide, operands.first_column, thread_index);
}

// The item's rows are tiles of one expert's gradient, which the dispatch does for every expert: so what it costs does
// not depend on how the pairs are spread.
template <class Shape>
TS_FUNCTION void expert_gradient(const TS_DEVICE Stored<Shape::kType>* lefts,
                                 const TS_DEVICE Stored<Shape::kType>* rights, const TS_DEVICE u32* routing,
                                 TS_DEVICE Stored<Shape::kType>* outputs, TS_CONSTANT ExpertGradientShared& shared,
                                 TS_CONSTANT RowSlice& item, TS_GROUP MatmulScratch<Shape>& scratch, u32 group,
                                 u32 thread_index) {
  using LeftTile = typename Shape::LeftTile;
  using RightTile = typename Shape::RightTile;
  const RoutingShape shape = {shared.routing.experts, shared.routing.pairs};
  const ExpertPairs pairs = pairs_of(routing, shape, group / item.count);
  const u32 tile = u32(item.first) + group % item.count;
  const u32 tiles_across = (shared.right.width + u32(Shape::kColumns - 1)) / u32(Shape::kColumns);
  const u32 first_row = tile / tiles_across * u32(Shape::kRows);
  const u32 first_column = tile % tiles_across * u32(Shape::kColumns);
  const u32 rows = shared.left.width - first_row;
  const u32 ahead = u32((Shape::kStages - 1) * Shape::kDepth);  // how far the copies are
  TS_GROUP uint4* chunks = &scratch.chunks[0];
  TileSums<Shape> sums = {};
  int stage = 0;
  for (u32 inner = 0; inner < pairs.count + ahead; inner += u32(Shape::kDepth)) {
    const TileRows<LeftTile> left_rows =
        routed_rows<LeftTile>(routing, shape, pairs, inner, shared.left.pairs, thread_index);
    const TileRows<RightTile> right_rows =
        routed_rows<RightTile>(routing, shape, pairs, inner, shared.right.pairs, thread_index);
    await_copies();
    group_barrier();
    if (inner < pairs.count) {
      read_tile<LeftTile>(chunks + stage, lefts, left_rows, shared.left.width, shared.left.wide, first_row,
                          thread_index);
      read_tile<RightTile>(chunks + stage + int(LeftTile::kChunks), rights, right_rows, shared.right.width,
                           shared.right.wide, first_column, thread_index);
    }
    if (Shape::kStages == 1) {
      await_copies();
      group_barrier();
    }
    stage = (Shape::kStages - 1) * Shape::kStageChunks - stage;
    if (inner >= ahead) multiply_stage(sums, chunks + stage, rows, thread_index);
  }

  using Output = typename Shape::OutputTile;
  round_sums(chunks, sums, lefts, 0U, thread_index);
  write_tile<Output>(outputs, chunks,
                     neighbouring_rows<Output>(pairs.expert * shared.left.width + first_row, rows, thread_index),
                     shared.right.width, shared.wide_output, first_column, thread_index);
}

}  // namespace TS_LANES
}  // namespace tinsmith
