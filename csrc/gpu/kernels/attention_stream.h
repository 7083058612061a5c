// Brings the streamed rows into group memory: keys and values, or queries and their outputs' gradients.
//
// A row that takes no part arrives as zeros, since a weight of zero would not stop a NaN in it.
#pragma once

#include "gpu/kernels/attention_walk.h"

namespace tinsmith {
namespace TS_LANES {

template <class Shape>
struct Stream {
  const TS_DEVICE typename Shape::Element* tensors[2];
  const TS_DEVICE float* terms;  // for a stream of queries
  Masks masks;
};

// A tile. Queries stream one head after another.
struct Cursor {
  int head;
  int start;
  int stage;
};

template <class Shape>
TS_FUNCTION bool has_tile(Cursor cursor, const TS_THREAD Walk& walk) {
  return cursor.start < walk.streamed.stop && (Shape::kOwnsKeys == 0 || cursor.head < walk.heads.stop);
}

template <class Shape>
TS_FUNCTION Cursor next_tile(Cursor cursor, const TS_THREAD Walk& walk) {
  cursor.start += Shape::kTile;
  cursor.stage = Shape::kStages - 1 - cursor.stage;
  if (Shape::kOwnsKeys != 0 && cursor.start >= walk.streamed.stop) {
    cursor.start = walk.streamed.first;
    ++cursor.head;
  }
  return cursor;
}

template <class Shape>
TS_FUNCTION bool takes_part(const TS_THREAD Stream<Shape>& stream, int head, int position, const TS_THREAD Walk& walk,
                            TS_CONSTANT AttentionShared& shared) {
  if (Shape::kOwnsKeys == 0) return is_present(stream.masks, shared, walk.batch, true, position);
  const float log_total = stream.terms[query_index(shared, walk.batch, head, position) * u64(kTermsPerQuery) + 1];
  return as_bits(log_total) != as_bits(kNoKeys);
}

template <class Shape>
TS_FUNCTION void fetch(const TS_THREAD Stream<Shape>& stream, Cursor cursor, int fold, const TS_THREAD Walk& walk,
                       TS_CONSTANT AttentionShared& shared, TS_GROUP AttentionScratch<Shape>& scratch) {
  const int threads = Shape::kSimdGroups * kSimdWidth;
  const int row_chunks = Shape::kFold / Shape::kChunk;
  const int rounds = (Shape::kTile * row_chunks + threads - 1) / threads;
  const int rows = lesser(walk.streamed.stop - cursor.start, Shape::kTile);
  const bool has_holes = walk.irregular || (Shape::kOwnsKeys != 0 && shared.bias_type != kNoBias);
  TS_CONSTANT HeadStrides& first_strides = Shape::kOwnsKeys != 0 ? shared.query : shared.key;
  TS_CONSTANT HeadStrides& second_strides = Shape::kOwnsKeys != 0 ? shared.grad_output : shared.value;
  const TS_DEVICE uint4* first = reinterpret_cast<const TS_DEVICE uint4*>(
      stream.tensors[0] + row_offset(first_strides, walk.batch, cursor.head, cursor.start) + fold * Shape::kFold);
  const TS_DEVICE uint4* second = reinterpret_cast<const TS_DEVICE uint4*>(
      stream.tensors[1] + row_offset(second_strides, walk.batch, cursor.head, cursor.start) + fold * Shape::kFold);

  u32 holes = 0;  // a bit for each round
  TS_ROLLED
  for (int round = 0; has_holes && round < rounds; ++round) {
    const int row = (round * threads + walk.thread_index) / row_chunks;
    if (row < rows && !takes_part(stream, cursor.head, cursor.start + row, walk, shared)) holes |= 1U << round;
  }
  TS_UNROLL
  for (int round = 0; round < rounds; ++round) {
    const u32 index = u32(round * threads + walk.thread_index);
    const u32 row = index / u32(row_chunks);
    const u32 chunk = index % u32(row_chunks);
    if (rounds * threads == Shape::kTile * row_chunks || row < u32(Shape::kTile)) {
      const bool wanted = int(row) < rows && (holes >> round & 1U) == 0U;
      const int column = fold * Shape::kFold + int(chunk) * Shape::kChunk;
      // The host keeps a tile's span below 2^32 chunks.
      start_copy(&scratch.tiles[cursor.stage][0][index + row],
                 first + (row * u32(first_strides.row / u64(Shape::kChunk)) + chunk), wanted && column < shared.width);
      start_copy(&scratch.tiles[cursor.stage][1][index + row],
                 second + (row * u32(second_strides.row / u64(Shape::kChunk)) + chunk),
                 wanted && column < shared.value_width);
    }
  }
  if (Shape::kOwnsKeys != 0 && walk.thread_index < Shape::kTile) {
    const u64 query = query_index(shared, walk.batch, cursor.head, cursor.start + walk.thread_index);
    start_copy(&scratch.terms[cursor.stage][walk.thread_index],
               reinterpret_cast<const TS_DEVICE uint4*>(stream.terms) + query, walk.thread_index < rows);
  }
}

template <class Shape>
TS_FUNCTION Cursor first_tile(const TS_THREAD Stream<Shape>& stream, const TS_THREAD Walk& walk,
                              TS_CONSTANT AttentionShared& shared, TS_GROUP AttentionScratch<Shape>& scratch) {
  const Cursor cursor = {walk.heads.first, walk.streamed.first, 0};
  if (Shape::kStages == 2 && has_tile<Shape>(cursor, walk)) fetch(stream, cursor, 0, walk, shared, scratch);
  return cursor;
}

// Returns when that fold of the tile can be read. With two stages, the next tile is then on its way.
template <class Shape>
TS_FUNCTION void await_tile(const TS_THREAD Stream<Shape>& stream, Cursor cursor, int fold, const TS_THREAD Walk& walk,
                            TS_CONSTANT AttentionShared& shared, TS_GROUP AttentionScratch<Shape>& scratch) {
  if (Shape::kStages == 1) {
    group_barrier();
    fetch(stream, cursor, fold, walk, shared, scratch);
  }
  await_copies();
  group_barrier();
  const Cursor next = next_tile<Shape>(cursor, walk);
  if (Shape::kStages == 2 && has_tile<Shape>(next, walk)) fetch(stream, next, 0, walk, shared, scratch);
}

template <class Shape>
TS_FUNCTION const TS_GROUP typename Shape::Element* tile_row(TS_GROUP AttentionScratch<Shape>& scratch, Cursor cursor,
                                                             int tensor, int row) {
  return reinterpret_cast<const TS_GROUP typename Shape::Element*>(&scratch.tiles[cursor.stage][tensor][0]) +
         row * Shape::kPitch;
}

}  // namespace TS_LANES
}  // namespace tinsmith
