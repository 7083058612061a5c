// A group's tile of a matmul, whose operands pass through group memory, kDepth of their inner axis at a time.
//
// A tile in group memory is made of lines, each a piece of some row of a tensor. Which rows those are is up to the
// caller, so a gather or a scatter costs nothing.
#pragma once

#include "gpu/kernels/matrix_dialect.h"
#include "gpu/kernels/quantized_blocks.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type, int Lines, int Width, int Threads>
struct Tile {
  enum : int {
    kType = Type,
    kLines = Lines,
    kWidth = Width,
    kThreads = Threads,
    kChunk = Pair<Type>::kSide / 2,  // the elements of 16 bytes
    kLineChunks = Width / kChunk,
    kPitch = Width + kChunk,  // so that neighbouring lines start in different banks
    kChunks = Lines * (kLineChunks + 1),
    kRounds = Lines * kLineChunks / Threads,  // a thread moves one chunk in each
  };
  static_assert(Threads % kLineChunks == 0 && Lines * kLineChunks % Threads == 0, "threads share a tile evenly");
};

// ops/experts/tiles.cpp explains the sizes, and chooses them.
template <int Type, bool LeftTransposed, bool RightTransposed, int Rows, int Columns, int Depth, int SimdRows,
          int SimdColumns, int Stages>
struct MatmulShape {
  enum : int {
    kType = Type,
    kLeftTransposed = LeftTransposed,
    kRightTransposed = RightTransposed,
    kRows = Rows,
    kColumns = Columns,
    kDepth = Depth,
    kSimdRows = SimdRows,
    kSimdColumns = SimdColumns,
    kStages = Stages,
    kSimdsDown = Rows / SimdRows,
    kThreads = Rows / SimdRows * (Columns / SimdColumns) * kSimdWidth,
    kSide = Pair<Type>::kSide,
  };
  using LeftTile = Tile<Type, (LeftTransposed ? Depth : Rows), (LeftTransposed ? Rows : Depth), kThreads>;
  using RightTile = Tile<Type, (RightTransposed ? Columns : Depth), (RightTransposed ? Depth : Columns), kThreads>;
  using OutputTile = Tile<Type, Rows, Columns, kThreads>;
  enum : int { kStageChunks = int(LeftTile::kChunks) + int(RightTile::kChunks) };
  static_assert(int(OutputTile::kChunks) <= Stages * kStageChunks, "the output takes the operands' place");
};

template <class Shape>
struct MatmulScratch {
  uint4 chunks[Shape::kStages * Shape::kStageChunks];
  LevelTable table;
};

TS_CONSTEXPR u32 kNoRow = 0xffffffffU;  // its line is read as zeros, and is not written

// The row of a tensor that a thread moves a chunk of, in each round.
template <class Part>
struct TileRows {
  u32 at[Part::kRounds];
};

template <class Part>
TS_FUNCTION u32 line_in(int round, u32 thread_index) {
  return u32(round * (Part::kThreads / Part::kLineChunks)) + thread_index / u32(Part::kLineChunks);
}

template <class Part>
TS_FUNCTION TileRows<Part> neighbouring_rows(u32 first, u32 count, u32 thread_index) {
  TileRows<Part> rows;
  TS_UNROLL
  for (int round = 0; round < Part::kRounds; ++round) {
    const u32 line = line_in<Part>(round, thread_index);
    rows.at[round] = line < count ? first + line : kNoRow;
  }
  return rows;
}

// Starts to copy the rows from `first_column` on. Zeros follow their end.
template <class Part>
TS_FUNCTION void read_tile(TS_GROUP uint4* tile, const TS_DEVICE Stored<Part::kType>* tensor, TileRows<Part> rows,
                           u32 width, u32 wide, u32 first_column, u32 thread_index) {
  const u32 chunk = thread_index % u32(Part::kLineChunks);
  const u32 column = first_column + chunk * u32(Part::kChunk);
  TS_UNROLL
  for (int round = 0; round < Part::kRounds; ++round) {
    const bool wanted = rows.at[round] != kNoRow && column < width;
    const TS_DEVICE Stored<Part::kType>* source = tensor + (u64(rows.at[round]) * width + column);
    TS_GROUP uint4* target = tile + line_in<Part>(round, thread_index) * u32(Part::kLineChunks + 1) + chunk;
    if (wide != 0U) {
      start_copy(target, reinterpret_cast<const TS_DEVICE uint4*>(source), wanted);
    } else {
      TS_ROLLED
      for (u32 k = 0; k < u32(Part::kChunk); ++k) {
        const u32 bits = wanted && column + k < width ? u32(source[k]) : 0U;
        reinterpret_cast<TS_GROUP Stored<Part::kType>*>(target)[k] = Stored<Part::kType>(bits);
      }
    }
  }
}

template <class Part>
TS_FUNCTION void write_tile(TS_DEVICE Stored<Part::kType>* tensor, const TS_GROUP uint4* tile, TileRows<Part> rows,
                            u32 width, u32 wide, u32 first_column, u32 thread_index) {
  const u32 chunk = thread_index % u32(Part::kLineChunks);
  const u32 column = first_column + chunk * u32(Part::kChunk);
  TS_UNROLL
  for (int round = 0; round < Part::kRounds; ++round) {
    if (rows.at[round] != kNoRow && column < width) {
      TS_DEVICE Stored<Part::kType>* target = tensor + (u64(rows.at[round]) * width + column);
      const TS_GROUP uint4* source = tile + line_in<Part>(round, thread_index) * u32(Part::kLineChunks + 1) + chunk;
      if (wide != 0U) {
        const uint4 words = *source;
        *reinterpret_cast<TS_DEVICE uint4*>(target) = words;
      } else {
        TS_ROLLED
        for (u32 k = 0; k < u32(Part::kChunk) && column + k < width; ++k) {
          target[k] = reinterpret_cast<const TS_GROUP Stored<Part::kType>*>(source)[k];
        }
      }
    }
  }
}

// A SIMD group's part of the output. Its strips of 16 rows alternate with those of the others, so that all have as much
// to do in a tile that is not full.
template <class Shape>
struct TileSums {
  Fragments at[Shape::kSimdRows / 16][Shape::kSimdColumns / 8];
};

template <class Shape>
TS_FUNCTION int strip_row(int strip, u32 thread_index) {
  return 16 * (strip * Shape::kSimdsDown + int(thread_index / u32(kSimdWidth) % u32(Shape::kSimdsDown)));
}

template <class Shape>
TS_FUNCTION int simd_column(u32 thread_index) {
  return int(thread_index / u32(kSimdWidth * Shape::kSimdsDown)) * Shape::kSimdColumns;
}

// Adds a stage's product to the first `Strips` strips.
template <class Shape, int Strips>
TS_FUNCTION void multiply_strips(TS_THREAD TileSums<Shape>& sums, const TS_GROUP uint4* stage, u32 thread_index) {
  using Element = Stored<Shape::kType>;
  const int lane = int(thread_index % u32(kSimdWidth));
  const int left_pitch = Shape::LeftTile::kPitch;
  const int right_pitch = Shape::RightTile::kPitch;
  const TS_GROUP Element* lefts = reinterpret_cast<const TS_GROUP Element*>(stage);
  const TS_GROUP Element* rights = reinterpret_cast<const TS_GROUP Element*>(stage + int(Shape::LeftTile::kChunks));
  TS_UNROLL
  for (int inner = 0; inner < Shape::kDepth; inner += Shape::kSide) {
    Left<Shape::kType> left[Strips];
    TS_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      const int row = strip_row<Shape>(strip, thread_index);
      const int corner = Shape::kLeftTransposed != 0 ? inner * left_pitch + row : row * left_pitch + inner;
      left[strip] = load_left < Shape::kType, Shape::kLeftTransposed != 0 > (lefts + corner, left_pitch, lane);
    }
    TS_UNROLL
    for (int across = 0; across < Shape::kSimdColumns; across += Shape::kSide) {
      const int column = simd_column<Shape>(thread_index) + across;
      const int corner = Shape::kRightTransposed != 0 ? column * right_pitch + inner : inner * right_pitch + column;
      const Right<Shape::kType> right = load_right < Shape::kType,
                                Shape::kRightTransposed != 0 > (rights + corner, right_pitch, lane);
      TS_UNROLL
      for (int strip = 0; strip < Strips; ++strip) multiply_add(&sums.at[strip][across / 8], left[strip], right);
    }
  }
}

// Adds a stage's product to the tile's first `rows` rows, and perhaps to more. An expert's last tile is seldom full.
template <class Shape>
TS_FUNCTION void multiply_stage(TS_THREAD TileSums<Shape>& sums, const TS_GROUP uint4* stage, u32 rows,
                                u32 thread_index) {
  if (strip_row<Shape>(Shape::kSimdRows / 32, thread_index) < int(rows)) {
    multiply_strips<Shape, Shape::kSimdRows / 16>(sums, stage, thread_index);
  } else if (strip_row<Shape>(0, thread_index) < int(rows)) {
    multiply_strips<Shape, Shape::kSimdRows / 32>(sums, stage, thread_index);
  }
}

// Rounds the sums into group memory, from where whole chunks can be written. The first `biased` columns gain a bias.
template <class Shape>
TS_FUNCTION void round_sums(TS_GROUP uint4* tile, TS_THREAD TileSums<Shape>& sums,
                            const TS_DEVICE Stored<Shape::kType>* bias, u32 biased, u32 thread_index) {
  const int lane = int(thread_index % u32(kSimdWidth));
  const int pair_words = Pair<Shape::kType>::kWords;
  group_barrier();
  TS_UNROLL
  for (int across = 0; across < Shape::kSimdColumns / 8; ++across) {
    const int column = simd_column<Shape>(thread_index) + 8 * across + lane_column(lane);
    const float first = u32(column) < biased ? value_of<Shape::kType>(u32(bias[column])) : 0.0F;
    const float second = u32(column + 1) < biased ? value_of<Shape::kType>(u32(bias[column + 1])) : 0.0F;
    TS_UNROLL
    for (int piece = 0; piece < Shape::kSimdRows / 8; ++piece) {
      const int row = strip_row<Shape>(piece / 2, thread_index) + 8 * (piece % 2) + lane_row(lane);
      const Pair<Shape::kType> pair = rounded_pair<Shape::kType>(sums.at[piece / 2][across].at[piece % 2][0] + first,
                                                                 sums.at[piece / 2][across].at[piece % 2][1] + second);
      TS_GROUP u32* target =
          reinterpret_cast<TS_GROUP u32*>(tile) + (row * Shape::OutputTile::kPitch + column) / 2 * pair_words;
      TS_UNROLL
      for (int word = 0; word < pair_words; ++word) target[word] = pair.words[word];
    }
  }
  group_barrier();
}

}  // namespace TS_LANES
}  // namespace tinsmith
