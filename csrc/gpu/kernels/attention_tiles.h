// The matrices of attention, as a SIMD group holds them.
//
// Every pass has one form. A group owns some rows (queries, or keys), 16 to a team of SIMD groups, and the rows of the
// other kind stream past them through group memory, a tile at a time. Scores exist only in registers, a step of a tile
// at a time: own rows times streamed rows. They then weigh streamed rows into sums for the own rows.
//
// Where one SIMD group has registers enough, it is a team by itself. attention_team.h has the larger ones.
#pragma once

#include "core/attention.h"
#include "gpu/kernels/matrix_dialect.h"

namespace tinsmith {
namespace TS_LANES {

// ops/attention/plan.h explains the sizes, and chooses them. The forward pass owns one tensor, and the backward two.
template <int Type, bool OwnsKeys, int Tensors, int Width, int Teams, int Tile, int Step, int Stages, int Part,
          int Shares, int Sides, int Folds>
struct AttentionShape {
  using Element = Stored<Type>;
  enum : int {
    kType = Type,
    kOwnsKeys = OwnsKeys,
    kTensors = Tensors,
    kTeams = Teams,
    kTile = Tile,
    kStep = Step,
    kStages = Stages,
    kPart = Part,
    kShares = Shares,
    kSides = Sides,
    kFolds = Folds,

    kMembers = Shares * Sides,  // of a team
    kSimdGroups = Teams * kMembers,
    kHeld = Tensors / Sides,                       // the own tensors of which a member holds a share
    kSummers = OwnsKeys ? Shares : int(kMembers),  // the members that sum columns of one result
    kFold = Width / Folds,                         // the columns in group memory
    kShare = kFold / Shares,                       // those of them that a member holds
    kSide = Pair<Type>::kSide,
    kChunk = kSide / 2,       // the elements of 16 bytes
    kPitch = kFold + kChunk,  // so that neighbouring rows of a tile start in different banks
    kPosts = kMembers == 1 ? 1 : Teams * Tensors * Shares * Step / 8 * kSimdWidth,
  };
  static_assert(Folds == 1 || (Stages == 1 && Step == Tile && Shares > 1), "folds take turns in the one tile");
};

template <class Shape>
struct AttentionScratch {
  uint4 tiles[Shape::kStages][2][Shape::kTile * Shape::kPitch / Shape::kChunk];
  uint4 terms[Shape::kStages][Shape::kTile];
  uint4 posts[Shape::kPosts];  // the members' products, for each other
  int findings[Shape::kSimdGroups][4];
};

// 16 rows of fp32 sums.
template <int Columns>
struct Sums {
  Fragments columns[Columns / 8];
};

// A lane's elements of a `Sums`, numbered from 0 to Columns / 2. The number must be known once loops are unrolled.
TS_FUNCTION int row_of(int element) { return element / 2 % 2; }
TS_FUNCTION int column_of(int element) { return element / 4 * 8 + element % 2; }  // beyond the lane's first

template <int Columns>
TS_FUNCTION TS_THREAD float& at(TS_THREAD Sums<Columns>& sums, int element) {
  return sums.columns[element / 4].at[row_of(element)][element % 2];
}

TS_FUNCTION float row_sum(float value) {
  value += as_float(exchange(as_bits(value), 1));
  return value + as_float(exchange(as_bits(value), kRowPartner));
}

TS_FUNCTION float row_maximum(float value) {
  value = maximum(value, as_float(exchange(as_bits(value), 1)));
  return maximum(value, as_float(exchange(as_bits(value), kRowPartner)));
}

TS_FUNCTION u64 row_offset(TS_CONSTANT HeadStrides& strides, int batch, int head, int row) {
  return u64(u32(batch)) * strides.batch + u64(u32(head)) * strides.head + u64(u32(row)) * strides.row;
}

// A lane's share of the own rows of one tensor, as they are stored, and zeros past their width. Fold follows fold.
template <class Shape>
struct Own {
  Pair<Shape::kType> at[Shape::kFolds * Shape::kShare / 8][2];
};

// A member's columns of one result. Fold follows fold.
template <class Shape>
using Result = Sums<Shape::kFolds * Shape::kPart>;

// Where a member's column is in the tensor, counted from its first, if it has `Columns` of each fold.
template <class Shape, int Columns>
TS_FUNCTION int unfolded(int column) {
  return column / Columns * Shape::kFold + column % Columns;
}

// Adds the product of each own row with each of a step's rows, from the column that `step` points at.
template <class Shape>
TS_FUNCTION void add_products(TS_THREAD Sums<Shape::kStep>& sums, const TS_THREAD Own<Shape>& own, int fold,
                              const TS_GROUP typename Shape::Element* step, int lane) {
  TS_UNROLL
  for (int column = 0; column < Shape::kShare; column += Shape::kSide) {
    Left<Shape::kType> left;
    TS_UNROLL
    for (int piece = 0; piece < Shape::kSide / 4; ++piece) {
      set_left(left, piece / 2, piece % 2, own.at[(fold * Shape::kShare + column) / 8 + piece / 2][piece % 2]);
    }
    TS_UNROLL
    for (int row = 0; row < Shape::kStep; row += Shape::kSide) {
      const int corner = row * Shape::kPitch + column;
      multiply_add(&sums.columns[row / 8], left, load_right<Shape::kType, true>(step + corner, Shape::kPitch, lane));
    }
  }
}

// Adds the step's rows, from the column that `step` points at, each times its weight.
template <class Shape>
TS_FUNCTION void add_weighted(TS_THREAD Result<Shape>& sums, int fold, TS_THREAD Sums<Shape::kStep>& weights,
                              const TS_GROUP typename Shape::Element* step, int lane) {
  TS_UNROLL
  for (int row = 0; row < Shape::kStep; row += Shape::kSide) {
    Left<Shape::kType> left;
    TS_UNROLL
    for (int piece = 0; piece < Shape::kSide / 4; ++piece) {
      const int element = row / 2 + 2 * piece;
      set_left(left, piece / 2, piece % 2, at(weights, element), at(weights, element + 1));
    }
    TS_UNROLL
    for (int column = 0; column < Shape::kPart; column += Shape::kSide) {
      const int corner = row * Shape::kPitch + column;
      multiply_add(&sums.columns[(fold * Shape::kPart + column) / 8], left,
                   load_right<Shape::kType, false>(step + corner, Shape::kPitch, lane));
    }
  }
}

// `target` is at the lane's first column, and has space for `columns` of them.
template <class Shape, int Type>
TS_FUNCTION void store_row(TS_DEVICE Stored<Type>* target, TS_THREAD Result<Shape>& sums, int row, float factor,
                           int columns) {
  TS_UNROLL
  for (int column = 0; column < Shape::kFolds * Shape::kPart; column += 8) {
    const int element = column / 2 + 2 * row;
    const int place = unfolded<Shape, Shape::kPart>(column);
    const Pair<Type> pair = rounded_pair<Type>(at(sums, element) * factor, at(sums, element + 1) * factor);
    if (place < columns) store_pair<Type>(target + place, pair);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
