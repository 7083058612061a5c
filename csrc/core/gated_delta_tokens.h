// What the gated delta rule does for each token by itself: it fills the token's records before the scans, and makes
// the results from them afterwards. core/gated_delta.h has the maths.
#pragma once

#include "core/exponential.h"
#include "core/gated_delta.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type>
struct DeltaTensors {
  const TS_DEVICE Stored<Type>* query;
  const TS_DEVICE Stored<Type>* key;
  const TS_DEVICE Stored<Type>* value;
  const TS_DEVICE Stored<kFloat32>* g;
  const TS_DEVICE Stored<kFloat32>* beta;
  const TS_DEVICE int* segments;
  const TS_DEVICE Stored<Type>* grad_output;
  TS_DEVICE Stored<kFloat32>* workspace;
  TS_DEVICE Stored<Type>* output;
  TS_DEVICE Stored<Type>* grad_query;
  TS_DEVICE Stored<Type>* grad_key;
  TS_DEVICE Stored<kFloat32>* grad_beta;
};

// One token of one key head, which serves the value heads from `first_head` to `end_head`.
struct DeltaToken {
  u64 row;
  u64 index;  // among the tokens of all rows
  u32 token;  // in the span
  u32 key_head;
  u32 first_head;
  u32 end_head;
  u32 lane;
};

// One token of one value head.
struct DeltaRecord {
  TS_DEVICE Stored<kFloat32>* terms;
  u32 width;
  u32 lane;
};

TS_FUNCTION DeltaRecord record_of(TS_DEVICE Stored<kFloat32>* workspace, TS_CONSTANT GatedDeltaShared& shared,
                                  DeltaToken place, u32 head) {
  const DeltaRecord record = {workspace + record_offset(shared, place.row * shared.heads + head, place.token),
                              shared.width, place.lane};
  return record;
}

TS_FUNCTION F32 read_vector(DeltaRecord record, u32 vector, u32 at) {
  return read_stretch<kFloat32>(record.terms + vector_offset(record.width, vector) + at, kStretchLanes, record.lane);
}

TS_FUNCTION void write_vector(DeltaRecord record, u32 vector, u32 at, F32 values) {
  write_stretch<kFloat32>(record.terms + vector_offset(record.width, vector) + at, kStretchLanes, record.lane, values);
}

TS_FUNCTION void write_term(DeltaRecord record, u32 term, F32 value) {
  write_stretch<kFloat32>(record.terms + term, 1U, record.lane, value);
}

TS_FUNCTION u64 head_offset(TS_CONSTANT TokenStrides& strides, u64 row, u32 token, u32 head) {
  return row * strides.row + token * strides.token + head * strides.head;
}

template <int Type>
TS_FUNCTION void gather_token(DeltaTensors<Type> tensors, TS_CONSTANT GatedDeltaShared& shared, DeltaToken place) {
  const u32 token = shared.first_token + place.token;
  const TS_DEVICE Stored<Type>* query = tensors.query + head_offset(shared.query, place.row, token, place.key_head);
  const TS_DEVICE Stored<Type>* key = tensors.key + head_offset(shared.key, place.row, token, place.key_head);
  F32 query_squares = splat(0.0F);
  F32 key_squares = splat(0.0F);
  F32 overlap = splat(0.0F);
  for (u32 at = 0U; at < shared.key_width; at += kStretchLanes) {
    const F32 q = read_stretch<Type>(query + at, shared.key_width - at, place.lane);
    const F32 k = read_stretch<Type>(key + at, shared.key_width - at, place.lane);
    query_squares = fused(q, q, query_squares);
    key_squares = fused(k, k, key_squares);
    overlap = fused(q, k, overlap);
  }
  const F32 query_scale = unit_scale(stretch_sum(query_squares), shared);
  const F32 key_scale = unit_scale(stretch_sum(key_squares), shared);
  overlap = stretch_sum(overlap) * query_scale * key_scale;
  const bool follows = shared.has_segments != 0U && token != 0U;
  const bool starts = follows && tensors.segments[place.index] != tensors.segments[place.index - 1U];

  for (u32 head = place.first_head; head < place.end_head; ++head) {
    const DeltaRecord record = record_of(tensors.workspace, shared, place, head);
    const u64 index = place.index * shared.heads + head;
    const TS_DEVICE Stored<Type>* value = tensors.value + head_offset(shared.value, place.row, token, head);
    const TS_DEVICE Stored<Type>* grad_output = tensors.grad_output + index * shared.value_width;
    write_term(record, kDecay, starts ? splat(0.0F) : exponential(read_shared(tensors.g + index)));
    write_term(record, kBeta, read_shared(tensors.beta + index));
    write_term(record, kOverlap, overlap);
    write_term(record, kQueryScale, query_scale);
    write_term(record, kKeyScale, key_scale);
    for (u32 at = 0U; at < shared.width; at += kStretchLanes) {
      const u32 keys = left_of(shared.key_width, at);
      const u32 values = left_of(shared.value_width, at);
      const F32 q = read_stretch<Type>(query + at, keys, place.lane);
      const F32 k = read_stretch<Type>(key + at, keys, place.lane);
      const F32 v = read_stretch<Type>(value + at, values, place.lane);
      const F32 gradient = read_stretch<Type>(grad_output + at, shared.backward * values, place.lane);
      write_vector(record, kUnitQuery, at, q * query_scale);
      write_vector(record, kUnitKey, at, k * key_scale);
      write_vector(record, kValueThenResult, at, v);
      if (shared.backward != 0U) write_vector(record, kGradOutput, at, gradient * shared.scale);
    }
  }
}

template <int Type>
TS_FUNCTION void scatter_output(DeltaTensors<Type> tensors, TS_CONSTANT GatedDeltaShared& shared, DeltaToken place) {
  for (u32 head = place.first_head; head < place.end_head; ++head) {
    const DeltaRecord record = record_of(tensors.workspace, shared, place, head);
    TS_DEVICE Stored<Type>* output = tensors.output + (place.index * shared.heads + head) * shared.value_width;
    for (u32 at = 0U; at < shared.value_width; at += kStretchLanes) {
      const F32 result = read_vector(record, kValueThenResult, at) * shared.scale;
      write_stretch<Type>(output + at, shared.value_width - at, place.lane, result);
    }
  }
}

// Writes the gradients of v and beta. Returns beta e.dout: the gradient of q.k in the token's own output.
template <int Type>
TS_FUNCTION F32 scatter_value_gradients(DeltaTensors<Type> tensors, TS_CONSTANT GatedDeltaShared& shared,
                                        DeltaRecord record, u64 index) {
  const F32 beta = read_shared(record.terms + kBeta);
  F32 grad_beta = splat(0.0F);
  F32 grad_overlap = splat(0.0F);
  for (u32 at = 0U; at < shared.value_width; at += kStretchLanes) {
    const F32 error = read_vector(record, kValueThenResult, at);
    const F32 grad_update = read_vector(record, kGradUpdate, at);
    grad_beta = fused(error, grad_update, grad_beta);
    grad_overlap = fused(error, read_vector(record, kGradOutput, at), grad_overlap);
    write_stretch<Type>(tensors.output + index * shared.value_width + at, shared.value_width - at, record.lane,
                        beta * grad_update);
  }
  write_stretch<kFloat32>(tensors.grad_beta + index, 1U, record.lane, stretch_sum(grad_beta));
  return beta * stretch_sum(grad_overlap);
}

template <int Type>
TS_FUNCTION void scatter_gradients(DeltaTensors<Type> tensors, TS_CONSTANT GatedDeltaShared& shared, DeltaToken place) {
  // The gradients of the unit q and k add up over the value heads, in the first one's record.
  const DeltaRecord first = record_of(tensors.workspace, shared, place, place.first_head);
  F32 along_query = splat(0.0F);
  F32 along_key = splat(0.0F);
  for (u32 head = place.first_head; head < place.end_head; ++head) {
    const DeltaRecord record = record_of(tensors.workspace, shared, place, head);
    const F32 grad_overlap = scatter_value_gradients(tensors, shared, record, place.index * shared.heads + head);
    F32 slope = splat(0.0F);
    for (u32 at = 0U; at < shared.key_width; at += kStretchLanes) {
      const F32 q = read_vector(first, kUnitQuery, at);
      const F32 k = read_vector(first, kUnitKey, at);
      const F32 query_read = read_vector(record, kGradQueryRead, at);
      const F32 key_read = read_vector(record, kGradKeyRead, at);
      const F32 key_written = read_vector(record, kGradKeyWritten, at);
      slope = fused(q, query_read, fused(k, key_read - key_written, slope));
      const F32 grad_query = fused(k, grad_overlap, query_read);
      const F32 grad_key = fused(q, grad_overlap, key_read + key_written);
      along_query = fused(q, grad_query, along_query);
      along_key = fused(k, grad_key, along_key);
      const bool adds = head != place.first_head;
      write_vector(first, kGradQueryRead, at, adds ? read_vector(first, kGradQueryRead, at) + grad_query : grad_query);
      write_vector(first, kGradKeyRead, at, adds ? read_vector(first, kGradKeyRead, at) + grad_key : grad_key);
    }
    write_term(record, kGradSlope, stretch_sum(slope));
  }

  // A normalised vector does not grow when it is stretched, so its gradient loses the part along itself.
  along_query = shared.normalizes != 0U ? stretch_sum(along_query) : splat(0.0F);
  along_key = shared.normalizes != 0U ? stretch_sum(along_key) : splat(0.0F);
  const F32 query_scale = read_shared(first.terms + kQueryScale);
  const F32 key_scale = read_shared(first.terms + kKeyScale);
  const u64 offset = (place.index * shared.key_heads + place.key_head) * shared.key_width;
  for (u32 at = 0U; at < shared.key_width; at += kStretchLanes) {
    const F32 grad_query =
        fused(-along_query, read_vector(first, kUnitQuery, at), read_vector(first, kGradQueryRead, at));
    const F32 grad_key = fused(-along_key, read_vector(first, kUnitKey, at), read_vector(first, kGradKeyRead, at));
    write_stretch<Type>(tensors.grad_query + offset + at, shared.key_width - at, place.lane, grad_query * query_scale);
    write_stretch<Type>(tensors.grad_key + offset + at, shared.key_width - at, place.lane, grad_key * key_scale);
  }
}

template <int Type>
TS_FUNCTION void move_token(DeltaTensors<Type> tensors, TS_CONSTANT GatedDeltaShared& shared, u64 item, u32 lane) {
  const u32 served = shared.heads / shared.key_heads;
  const u32 key_head = u32(item % shared.key_heads);
  const u32 token = u32(item / shared.key_heads % shared.tokens);
  const u64 row = item / shared.key_heads / shared.tokens;
  const u64 index = row * shared.length + shared.first_token + token;
  const DeltaToken place = {row, index, token, key_head, key_head * served, (key_head + 1U) * served, lane};
  if (shared.stage == kGatherTokens) {
    gather_token(tensors, shared, place);
  } else if (shared.backward == 0U) {
    scatter_output(tensors, shared, place);
  } else {
    scatter_gradients(tensors, shared, place);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
