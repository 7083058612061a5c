// A step's matmuls, by a team of SIMD groups that own the same rows.
//
// Wide rows and their sums do not fit one SIMD group's registers. So each member holds a share of the width and, with
// two sides, of only one of the backward pass's two own tensors. The members post their products in group memory and
// add them up, all in one order. Each then has the step's scores, and sums its own columns: no matmul is done twice.
//
// Rows that are too wide for group memory pass through it in folds: forwards for the products, and back for the sums.
#pragma once

#include "gpu/kernels/attention_stream.h"

namespace tinsmith {
namespace TS_LANES {

// All that a member keeps from one step to the next, but for a few scalars. Keys have two results: dV, then dK.
template <class Shape>
struct Member {
  enum : int { kResults = Shape::kOwnsKeys != 0 ? int(Shape::kHeld) : 1 };
  Own<Shape> own[Shape::kHeld];
  Result<Shape> results[kResults];
};

// For each own tensor, its products with the step's rows; and later, the weights that are made of those.
template <class Shape>
struct Step {
  Sums<Shape::kStep> of[Shape::kTensors];
};

template <class Shape>
TS_FUNCTION TS_GROUP uint4* post_of(TS_GROUP AttentionScratch<Shape>& scratch, const TS_THREAD Walk& walk, int tensor,
                                    int share) {
  const int index = (walk.team * Shape::kTensors + tensor) * Shape::kShares + share;
  return &scratch.posts[index * (Shape::kStep / 8 * kSimdWidth) + walk.lane];
}

template <int Columns>
TS_FUNCTION void post(TS_GROUP uint4* target, TS_THREAD Sums<Columns>& sums) {
  TS_UNROLL
  for (int first = 0; first < Columns / 2; first += 4) {
    const uint4 words = {as_bits(at(sums, first)), as_bits(at(sums, first + 1)), as_bits(at(sums, first + 2)),
                         as_bits(at(sums, first + 3))};
    target[first / 4 * kSimdWidth] = words;
  }
}

template <class Shape>
TS_FUNCTION Sums<Shape::kStep> sum_of_posts(TS_GROUP AttentionScratch<Shape>& scratch, const TS_THREAD Walk& walk,
                                            int tensor) {
  Sums<Shape::kStep> sums = {};
  TS_UNROLL
  for (int share = 0; share < Shape::kShares; ++share) {
    TS_UNROLL
    for (int first = 0; first < Shape::kStep / 2; first += 4) {
      const uint4 words = post_of(scratch, walk, tensor, share)[first / 4 * kSimdWidth];
      const float values[4] = {as_float(words.x), as_float(words.y), as_float(words.z), as_float(words.w)};
      TS_UNROLL
      for (int k = 0; k < 4; ++k) at(sums, first + k) = share == 0 ? values[k] : at(sums, first + k) + values[k];
    }
  }
  return sums;
}

// Turns a member's own products, which come first in `step`, into the team's. `row` is the step's first in the tile.
template <class Shape>
TS_FUNCTION void join(TS_THREAD Step<Shape>& step, int row, const TS_THREAD Walk& walk,
                      TS_GROUP AttentionScratch<Shape>& scratch) {
  const bool is_whole = Shape::kShares == 1;
  const bool sums_values = Shape::kOwnsKeys != 0 && Shape::kSides == 2 && walk.side == 0;  // that takes only P
  if (row > 0) group_barrier();  // the last step's posts have been read; a new tile has a barrier of its own
  TS_UNROLL
  for (int held = 0; held < Shape::kHeld; ++held) {
    if (Shape::kOwnsKeys == 0 || !is_whole || sums_values)
      post(post_of(scratch, walk, walk.side + held, walk.share), step.of[held]);
  }
  group_barrier();
  if (Shape::kTensors == 2) {
    step.of[Shape::kTensors - 1] = step.of[0];
    if (!sums_values && (!is_whole || walk.side == 0)) step.of[Shape::kTensors - 1] = sum_of_posts(scratch, walk, 1);
  }
  if (!is_whole || walk.side != 0) step.of[0] = sum_of_posts(scratch, walk, 0);
}

template <class Shape>
TS_FUNCTION Step<Shape> step_products(const TS_THREAD Member<Shape>& member, const TS_THREAD Stream<Shape>& stream,
                                      Cursor cursor, int row, const TS_THREAD Walk& walk,
                                      TS_CONSTANT AttentionShared& shared, TS_GROUP AttentionScratch<Shape>& scratch) {
  Step<Shape> step = {};
  TS_UNROLL
  for (int fold = 0; fold < Shape::kFolds; ++fold) {
    if (fold > 0) await_tile(stream, cursor, fold, walk, shared, scratch);
    TS_UNROLL
    for (int held = 0; held < Shape::kHeld; ++held) {
      add_products(step.of[held], member.own[held], fold,
                   tile_row(scratch, cursor, walk.side + held, row) + walk.share * Shape::kShare, walk.lane);
    }
  }
  if (Shape::kMembers > 1) join(step, row, walk, scratch);
  return step;
}

// The first weights, P, go with the second streamed tensor: V, or dO. The second, dS, go with the first: K, or Q.
template <class Shape>
TS_FUNCTION void add_step(TS_THREAD Member<Shape>& member, TS_THREAD Step<Shape>& step,
                          const TS_THREAD Stream<Shape>& stream, Cursor cursor, int row, const TS_THREAD Walk& walk,
                          TS_CONSTANT AttentionShared& shared, TS_GROUP AttentionScratch<Shape>& scratch) {
  const int first = Shape::kOwnsKeys != 0 ? walk.side : Shape::kTensors - 1;
  TS_UNROLL
  for (int element = 0; element < Shape::kStep / 2; ++element) {
    const float second = at(step.of[Shape::kTensors - 1], element);
    if (first != 0) at(step.of[0], element) = second;
  }
  TS_UNROLL
  for (int fold = Shape::kFolds - 1; fold >= 0; --fold) {
    if (fold < Shape::kFolds - 1) await_tile(stream, cursor, fold, walk, shared, scratch);
    TS_UNROLL
    for (int result = 0; result < Member<Shape>::kResults; ++result) {
      add_weighted<Shape>(member.results[result], fold, step.of[result],
                          tile_row(scratch, cursor, 1 - first - result, row) + walk.first_column, walk.lane);
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
