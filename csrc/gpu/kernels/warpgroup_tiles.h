// The operands of gpu/kernels/warpgroup_matmul.h in group memory: how they lie, are dequantized and are multiplied.
//
// An operand is made of lines of 64 elements. A line of the weight is one of its blocks: a column of the output for 64
// of the inner axis if it is transposed, and else the other way round, in panels of 64 lines.
#pragma once

#include "gpu/kernels/matmul_tiles.h"
#include "gpu/kernels/warpgroup_dialect.h"
// This is written over the lanes above.
#include "core/warpgroup_matmul.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kLineChunks = 8;  // of 16 bytes
TS_CONSTEXPR int kWarpgroupThreads = 4 * kSimdWidth;
TS_CONSTEXPR int kWarpgroupRows = 64;
TS_CONSTEXPR int kWarpgroupColumns = 128;

// ops/warpgroup_matmul.cpp explains the sizes, and chooses them.
template <int Type, bool Transposed, int Rows, int Columns, int SimdRows, int Stages, int Producers>
struct WarpgroupShape {
  using Sums = MatmulShape<Type, false, Transposed, Rows, Columns, int(kStepDepth), SimdRows, Columns, 2>;
  enum : int {
    kType = Type,
    kTransposed = Transposed,
    kRows = Rows,
    kColumns = Columns,
    kStrips = SimdRows / 16,
    kStages = Stages,
    kProducers = Producers,
    kMultipliers = Sums::kThreads,
    kMovers = Producers != 0 ? Producers : int(kMultipliers),  // the threads that copy and dequantize
    kHalves = 2 * Columns / kMovers,                           // of a line, that each of those does
    kLag = Producers != 0 ? 1 : 0,                             // the turns for which a product may run on
    kAhead = Stages - 1 - kLag,                                // those by which the copies lead
    kWeights = 2 + kLag,
#ifdef TS_HAS_WARPGROUPS
    kInWarpgroups = Columns == kWarpgroupColumns,
#else
    kInWarpgroups = 0,
#endif
  };
};

// A step's inputs, and the codes of the next step's weights.
template <class Shape>
struct WarpgroupStage {
  uint4 inputs[Shape::kRows * kLineChunks];
  uint4 codes[2 * Shape::kColumns];
  u32 scaling[2 * Shape::kColumns];  // each line's grid, and the word that has its scale
};

template <class Shape>
struct WarpgroupScratch {
  uint4 weights[Shape::kWeights][Shape::kColumns * kLineChunks];
  WarpgroupStage<Shape> stages[Shape::kStages];
};

// For warpgroups, the chunks of eight neighbouring lines are in different orders, and so in different banks.
template <class Shape>
TS_FUNCTION u32 chunk_at(u32 line, u32 chunk) {
  return line * kLineChunks + (Shape::kInWarpgroups != 0 ? chunk ^ line % kLineChunks : chunk);
}

// A block's 16 weights, rounded: their low bytes and their high ones. Group memory is too busy to hold a table.
struct BlockBytes {
  u32 low[4];
  u32 high[4];
};

template <int Type>
TS_FUNCTION BlockBytes block_bytes(float factor) {
  BlockBytes bytes;
  TS_UNROLL
  for (int k = 0; k < kNf4Count; k += 4) {
    const u32 first = rounded_pair<Type>(kNf4Levels[k] * factor, kNf4Levels[k + 1] * factor).words[0];
    const u32 second = rounded_pair<Type>(kNf4Levels[k + 2] * factor, kNf4Levels[k + 3] * factor).words[0];
    bytes.low[k / 4] = choose_bytes(first, second, 0x6420U);
    bytes.high[k / 4] = choose_bytes(first, second, 0x7531U);
  }
  return bytes;
}

// Of four codes: their three low bits choose within each half of the table, and the top bit between the halves.
TS_FUNCTION u32 bytes_of_codes(const TS_THREAD u32* table, u32 places, u32 halves) {
  return choose_bytes(choose_bytes(table[0], table[1], places), choose_bytes(table[2], table[3], places), halves);
}

TS_FUNCTION uint4 weights_of(const TS_THREAD BlockBytes& bytes, u32 codes) {
  u32 words[4];
  TS_UNROLL
  for (int part = 0; part < 2; ++part) {
    const u32 places = (codes & 0x77777777U) >> (16 * part);
    const u32 halves = ((codes >> 1 & 0x44444444U) | 0x32103210U) >> (16 * part);
    const u32 low = bytes_of_codes(bytes.low, places, halves);
    const u32 high = bytes_of_codes(bytes.high, places, halves);
    words[2 * part] = choose_bytes(low, high, 0x5140U);
    words[2 * part + 1] = choose_bytes(low, high, 0x7362U);
  }
  const uint4 weights = {words[0], words[1], words[2], words[3]};
  return weights;
}

template <class Shape>
TS_FUNCTION u32 own_line(u32 mover) {
  return mover * u32(Shape::kHalves) / 2U;
}

template <class Shape>
struct LineCodes {
  uint4 halves[Shape::kHalves];
  u32 grid;
  u32 scale;
};

// `block` is that of the thread's line, counted through the weight.
template <class Shape>
TS_FUNCTION LineCodes<Shape> read_line(const TS_GROUP WarpgroupStage<Shape>& stage, u32 block, u32 mover) {
  const u32 line = own_line<Shape>(mover);
  LineCodes<Shape> codes;
  codes.grid = stage.scaling[2U * line];
  codes.scale = reinterpret_cast<const TS_GROUP u8*>(&stage.scaling[2U * line + 1U])[block % 4U];
  TS_UNROLL
  for (int k = 0; k < Shape::kHalves; ++k) codes.halves[k] = stage.codes[mover * u32(Shape::kHalves) + u32(k)];
  return codes;
}

template <class Shape>
TS_FUNCTION void dequantize_line(TS_GROUP uint4* weights, LineCodes<Shape> codes, u32 mover) {
  const BlockBytes bytes = block_bytes<Shape::kType>(block_factor<kNf4Bits>(codes.grid, codes.scale));
  const u32 first = chunk_at<Shape>(own_line<Shape>(mover), mover * u32(Shape::kHalves) % 2U * 4U);
  TS_UNROLL
  for (int k = 0; k < Shape::kHalves; ++k) {
    const u32 words[4] = {codes.halves[k].x, codes.halves[k].y, codes.halves[k].z, codes.halves[k].w};
    TS_UNROLL
    for (int word = 0; word < 4; ++word) weights[first ^ u32(4 * k + word)] = weights_of(bytes, words[word]);
  }
}

// Of the strip of 16 rows that starts at `row`, for 16 of the inner axis.
template <class Shape>
TS_FUNCTION void start_product(TS_THREAD Fragments* sums, const TS_GROUP uint4* inputs, const TS_GROUP uint4* weights,
                               int row, int inner, int lane) {
  const int depth = int(kStepDepth);
  const int right = Shape::kTransposed != 0 ? inner : inner * depth;
#ifdef TS_HAS_WARPGROUPS
  if (Shape::kInWarpgroups != 0) {
    const int left = row / kWarpgroupRows * kWarpgroupRows * depth + inner;
    return start_warpgroup_product<Shape::kType, (Shape::kTransposed != 0)>(sums, inputs + left / 8,
                                                                            weights + right / 8);
  }
#endif
  const Left<Shape::kType> left =
      load_left<Shape::kType, false>(reinterpret_cast<const TS_GROUP u16*>(inputs) + row * depth + inner, depth, lane);
  TS_UNROLL
  for (int column = 0; column < Shape::kColumns; column += 16) {
    const int across = Shape::kTransposed != 0 ? column * depth : column / depth * depth * depth + column % depth;
    const TS_GROUP u16* corner = reinterpret_cast<const TS_GROUP u16*>(weights) + right + across;
    multiply_add(sums + column / 8, left, load_right<Shape::kType, (Shape::kTransposed != 0)>(corner, depth, lane));
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
