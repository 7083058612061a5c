// Gives each chunk's records their terms, and their rows of X and A (see gated_delta_chunks.h). A SIMD group does a
// chunk.
#pragma once

#include "gpu/kernels/gated_delta_chunks.h"

namespace tinsmith {
namespace TS_LANES {

enum Gram : int { kKeysByKeys, kQueriesByKeys, kQueriesByQueries, kGrams };

struct PrepareScratch {
  Lines<kHeadWidth> keys;
  Lines<kHeadWidth> queries;
  float grams[kGrams][kChunk][kChunk + 1];
  float decays[kChunk];
  float scales[2][kChunk];      // of the left factors of the first two
  float steps[kChunk][kChunk];  // N B
};

TS_FUNCTION void multiply_heads(TS_GROUP PrepareScratch& scratch, int lane) {
  Square grams[kGrams] = {};
  TS_UNROLL
  for (int column = 0; column < kHeadWidth; column += kChunk) {
    const Left<kBFloat16> queries = left_at<false>(scratch.queries, column, lane);
    const Right<kBFloat16> keys = right_at<true>(scratch.keys, column, lane);
    add_product(grams[kKeysByKeys], left_at<false>(scratch.keys, column, lane), keys);
    add_product(grams[kQueriesByKeys], queries, keys);
    add_product(grams[kQueriesByQueries], queries, right_at<true>(scratch.queries, column, lane));
  }
  TS_UNROLL
  for (int k = 0; k < kGrams * kSquareElements; ++k) {
    const int element = k % kSquareElements;
    scratch.grams[k / kSquareElements][square_row(element, lane)][square_column(element, lane)] =
        element_of(grams[k / kSquareElements], element);
  }
}

TS_FUNCTION void gated_delta_prepare(const TS_DEVICE u16* query, const TS_DEVICE u16* key, const TS_DEVICE u32* g,
                                     const TS_DEVICE u32* betas, const TS_DEVICE int* segments,
                                     TS_DEVICE u32* workspace, TS_CONSTANT GatedDeltaShared& shared,
                                     TS_CONSTANT RowSlice& slice, TS_GROUP PrepareScratch& scratch, u32 group,
                                     u32 thread_index) {
  const u32 chunks = chunk_count(shared);
  const ChunkPlace place = chunk_place(shared, slice.first + group / chunks, group % chunks);
  fetch_head<kSimdWidth>(scratch.keys, key, shared.key, place.key_head, shared, place, thread_index);
  fetch_head<kSimdWidth>(scratch.queries, query, shared.query, place.key_head, shared, place, thread_index);

  // A lane has a token's column: the first 16 of X, and the others of A.
  const int own = int(thread_index) % kChunk;
  const int gram = int(thread_index) / kChunk;
  const bool present = u32(own) < place.count;
  float decay = 1.0F;
  float beta = 0.0F;
  if (present) {
    const u64 index = token_index(shared, place, u32(own));
    const bool follows = shared.has_segments != 0U && shared.first_token + place.first + u32(own) != 0U;
    const float kept = exponential(as_float(g[index * shared.heads + place.value_head]));
    beta = as_float(betas[index * shared.heads + place.value_head]);
    decay = follows && segments[index] != segments[index - 1U] ? 0.0F : kept;
  }
  await_copies();
  group_barrier();
  multiply_heads(scratch, int(thread_index));
  group_barrier();
  const float squares = scratch.grams[gram == kKeysByKeys ? kKeysByKeys : kQueriesByQueries][own][own];
  scratch.scales[gram][own] = present ? unit_scale(squares, shared) : 0.0F;
  if (gram == kKeysByKeys) scratch.decays[own] = decay;
  group_barrier();

  const float key_scale = scratch.scales[kKeysByKeys][own];
  float column[kChunk];
  float before = 1.0F;
  float after = 1.0F;
  TS_UNROLL
  for (int token = 0; token < kChunk; ++token) {
    before *= token <= own ? scratch.decays[token] : 1.0F;
    after *= token <= own ? 1.0F : scratch.decays[token];
    const float product = scratch.grams[gram][token][own] * scratch.scales[gram][token] * key_scale;
    column[token] = token + gram > own ? after * product : 0.0F;
    if (gram == kKeysByKeys) scratch.steps[token][own] = column[token] * beta;
  }
  group_barrier();
  if (gram == kKeysByKeys) {
    TS_UNROLL
    for (int k = 0; k < kChunk * kChunk; ++k) {
      const int token = k / kChunk;
      const int earlier = k % kChunk;
      if (earlier < token) column[token] = fused(-scratch.steps[token][earlier], column[earlier], column[token]);
    }
  }

  TS_DEVICE u32* records = workspace + record_offset(shared, place.head, place.first);
  TS_UNROLL
  for (int token = 0; token < kChunk; ++token) {
    if (u32(token) >= place.count) continue;
    const PairPieces pieces = pieces_of(column[token], 0.0F);
    TS_DEVICE u16* row = reinterpret_cast<TS_DEVICE u16*>(records + u32(token) * shared.record) +
                         (gram == kKeysByKeys ? kSolverAt : kOverlapsAt);
    row[own] = u16(pieces.high.words[0]);
    row[kChunk + own] = u16(pieces.low.words[0]);
  }
  if (present) {
    const uint4 first = {as_bits(decay), as_bits(beta), 0U, as_bits(scratch.scales[kQueriesByKeys][own])};
    const uint4 second = {as_bits(key_scale), 0U, as_bits(before), as_bits(after)};
    reinterpret_cast<TS_DEVICE uint4*>(records + u32(own) * shared.record)[gram] = gram == 0 ? first : second;
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
