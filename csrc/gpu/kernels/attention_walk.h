// Which rows a group owns, and which of the other kind they can see.
//
// The queries of the heads that share a key head are owned together, token by token, so that they share each tile too.
#pragma once

#include "gpu/kernels/attention_tiles.h"
// This is written over the lanes above.
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kLargestInt = 0x7fffffff;

TS_FUNCTION int lesser(int left, int right) { return left < right ? left : right; }
TS_FUNCTION int greater(int left, int right) { return left > right ? left : right; }
TS_FUNCTION int simd_least(int value) { return int(reduce_min_signed<kSimdWidth>(u32(value))); }
TS_FUNCTION int simd_greatest(int value) { return int(reduce_max_signed<kSimdWidth>(u32(value))); }

// An absent one points at anything.
struct Masks {
  const TS_DEVICE u8* bias;
  const TS_DEVICE u8* key_mask;
  const TS_DEVICE int* segments;
};

struct Interval {
  int first;
  int stop;
};

struct Walk {
  int thread_index;
  int lane;
  int team;
  int side;   // the first own tensor that this member holds
  int share;  // of its width
  int batch;
  int key_head;
  Interval heads;  // that stream
  int split;
  int first_column;  // of the member's part of a result

  // The lane's two rows. Those past the end have the place of the last, and are neither read nor stored.
  int position[2];
  int head[2];
  bool stored[2];

  Interval streamed;     // all that the group can see
  Interval seen_by_any;  // by a row of this team, going by positions
  Interval seen_by_all;
  bool irregular;  // whether padding or segments hide something within `streamed`
};

// What the own rows from `first` to `last` reach. With the two swapped, what every one of them does.
template <class Shape>
TS_FUNCTION Interval reach(TS_CONSTANT AttentionShared& shared, int first, int last) {
  const int offset = Shape::kOwnsKeys != 0 ? -shared.diagonal : shared.diagonal - shared.window + 1;
  const Interval interval = {first + offset, last + offset + shared.window};
  return interval;
}

TS_FUNCTION Interval overlap(Interval left, Interval right) {
  const Interval both = {greater(left.first, right.first), lesser(left.stop, right.stop)};
  return both;
}

TS_FUNCTION bool is_present(Masks masks, TS_CONSTANT AttentionShared& shared, int batch, bool is_key, int position) {
  return !is_key || shared.has_key_mask == 0 || masks.key_mask[u64(batch) * u64(shared.keys) + u64(position)] != 0;
}

TS_FUNCTION int segment_of(Masks masks, TS_CONSTANT AttentionShared& shared, int batch, bool is_key, int position) {
  if (shared.has_segments == 0) return 0;
  return masks.segments[u64(batch) * u64(shared.keys) + u64(position + (is_key ? 0 : shared.keys - shared.queries))];
}

// Narrows `streamed` to the first and the last row that padding and segments let the owned positions see.
template <class Shape>
TS_FUNCTION void survey(TS_THREAD Walk& walk, Interval owned, Masks masks, TS_CONSTANT AttentionShared& shared,
                        TS_GROUP AttentionScratch<Shape>& scratch) {
  const bool owns_keys = Shape::kOwnsKeys != 0;
  int least = kLargestInt;
  int most = -kLargestInt - 1;
  int absent = 0;
  for (int position = owned.first + walk.lane; position < owned.stop; position += kSimdWidth) {
    if (is_present(masks, shared, walk.batch, owns_keys, position)) {
      const int segment = segment_of(masks, shared, walk.batch, owns_keys, position);
      least = lesser(least, segment);
      most = greater(most, segment);
    } else {
      absent = 1;
    }
  }
  least = simd_least(least);
  most = simd_greatest(most);
  absent = simd_greatest(absent);

  Interval found = {walk.streamed.stop, walk.streamed.first};
  u32 count = 0;
  for (int position = walk.streamed.first + walk.thread_index; position < walk.streamed.stop;
       position += Shape::kSimdGroups * kSimdWidth) {
    const int segment = segment_of(masks, shared, walk.batch, !owns_keys, position);
    if (is_present(masks, shared, walk.batch, !owns_keys, position) && segment >= least && segment <= most) {
      found.first = lesser(found.first, position);
      found.stop = position + 1;
      ++count;
    }
  }
  found.first = simd_least(found.first);
  found.stop = simd_greatest(found.stop);
  for (int distance = kSimdWidth / 2; distance > 0; distance /= 2) count += exchange(count, distance);
  if (walk.lane == 0) {
    scratch.findings[walk.thread_index / kSimdWidth][0] = found.first;
    scratch.findings[walk.thread_index / kSimdWidth][1] = found.stop;
    scratch.findings[walk.thread_index / kSimdWidth][2] = int(count);
  }
  group_barrier();
  int total = 0;
  for (int other = 0; other < Shape::kSimdGroups; ++other) {
    found.first = lesser(found.first, scratch.findings[other][0]);
    found.stop = greater(found.stop, scratch.findings[other][1]);
    total += scratch.findings[other][2];
  }
  walk.streamed = found;
  walk.irregular = absent != 0 || least != most || total != found.stop - found.first;
}

// Finds the group's place in the grid of core/attention.h. Returns its tile.
template <class Shape>
TS_FUNCTION int locate(TS_THREAD Walk& walk, TS_CONSTANT AttentionShared& shared, int group) {
  const int part = Shape::kSummers * Shape::kPart == Shape::kFold ? 0 : group % shared.parts;
  walk.first_column =
      (part * Shape::kSummers + (walk.side * Shape::kShares + walk.share) % Shape::kSummers) * Shape::kPart;
  walk.split = group / shared.parts % shared.splits;
  const int index = group / (shared.parts * shared.splits);
  const int bundle_start = index / (shared.bundle * shared.tiles) * shared.bundle;
  const int bundle_size = lesser(shared.bundle, shared.batch * shared.key_heads - bundle_start);
  const int within = index - bundle_start * shared.tiles;
  walk.batch = (bundle_start + within % bundle_size) / shared.key_heads;
  walk.key_head = (bundle_start + within % bundle_size) % shared.key_heads;
  return Shape::kOwnsKeys != 0 ? within / bundle_size : shared.tiles - 1 - within / bundle_size;
}

template <class Shape>
TS_FUNCTION Walk plan_walk(Masks masks, TS_CONSTANT AttentionShared& shared, TS_CONSTANT AttentionItem& item,
                           TS_GROUP AttentionScratch<Shape>& scratch, u32 group, u32 thread_index) {
  Walk walk;
  walk.thread_index = int(thread_index);
  walk.lane = int(thread_index % u32(kSimdWidth));
  const u32 simd_group = thread_index / u32(kSimdWidth);
  walk.team = int(simd_group / u32(Shape::kMembers));
  walk.side = int(simd_group / u32(Shape::kShares) % u32(Shape::kSides));
  walk.share = int(simd_group % u32(Shape::kShares));
  const int first_row = locate<Shape>(walk, shared, int(item.first_group + group)) * Shape::kTeams * kSimdRows;
  const int simd_row = first_row + walk.team * kSimdRows;
  const int heads = Shape::kOwnsKeys != 0 ? 1 : shared.group_heads;
  const int last_row = (Shape::kOwnsKeys != 0 ? shared.keys : shared.queries) * heads - 1;
  TS_UNROLL
  for (int which = 0; which < 2; ++which) {
    const int row = simd_row + 8 * which + lane_row(walk.lane);
    walk.position[which] = lesser(row, last_row) / heads;
    walk.head[which] = walk.key_head * heads + lesser(row, last_row) % heads;
    walk.stored[which] = row <= last_row;
  }

  walk.heads.first =
      Shape::kOwnsKeys != 0 ? walk.key_head * shared.group_heads + walk.split * shared.split_size : walk.key_head;
  walk.heads.stop = walk.heads.first + (Shape::kOwnsKeys != 0 ? shared.split_size : 1);
  const Interval owned = {first_row / heads, lesser(first_row + Shape::kTeams * kSimdRows - 1, last_row) / heads + 1};
  const int split_start = shared.first_key + walk.split * shared.split_size;
  const Interval keys = {split_start, lesser(split_start + shared.split_size, shared.keys)};
  const Interval queries = {0, shared.queries};
  walk.streamed = overlap(reach<Shape>(shared, owned.first, owned.stop - 1), Shape::kOwnsKeys != 0 ? queries : keys);
  walk.streamed.stop = greater(walk.streamed.stop, walk.streamed.first);
  walk.irregular = false;
  if (shared.has_key_mask != 0 || shared.has_segments != 0) survey(walk, owned, masks, shared, scratch);
  const int seen = greater(walk.streamed.stop - walk.streamed.first, 0);
  if (seen < item.least_seen || seen > item.most_seen) {
    walk.streamed.stop = walk.streamed.first;
    walk.stored[0] = walk.stored[1] = false;
  }

  const int simd_first = simd_row / heads;
  const int simd_last = lesser(simd_row + kSimdRows - 1, last_row) / heads;
  walk.seen_by_any = overlap(reach<Shape>(shared, simd_first, simd_last), walk.streamed);
  walk.seen_by_all = overlap(reach<Shape>(shared, simd_last, simd_first), walk.streamed);
  if (simd_row > last_row) walk.seen_by_any.stop = 0;
  if (Shape::kMembers > 1) walk.seen_by_any = walk.streamed;  // a step has barriers then, which no team may skip
  return walk;
}

// Whether this SIMD group has anything to do with the step from `start`.
template <class Shape>
TS_FUNCTION bool sees_step(const TS_THREAD Walk& walk, int start) {
  return start < walk.seen_by_any.stop && start + Shape::kStep > walk.seen_by_any.first;
}

// Where a query's statistics or terms are, in units of them.
TS_FUNCTION u64 query_index(TS_CONSTANT AttentionShared& shared, int batch, int head, int position) {
  return (u64(batch) * u64(shared.key_heads * shared.group_heads) + u64(head)) * u64(shared.queries) + u64(position);
}

// Where the lane's first column of one of its rows is.
TS_FUNCTION u64 own_offset(const TS_THREAD Walk& walk, TS_CONSTANT HeadStrides& strides, int row) {
  return row_offset(strides, walk.batch, walk.head[row], walk.position[row]) + u64(lane_column(walk.lane));
}

template <class Shape>
TS_FUNCTION void take_own(TS_THREAD Own<Shape>& own, const TS_DEVICE typename Shape::Element* tensor,
                          TS_CONSTANT HeadStrides& strides, int width, const TS_THREAD Walk& walk) {
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    const TS_DEVICE typename Shape::Element* first =
        tensor + own_offset(walk, strides, row) + walk.share * Shape::kShare;
    const int columns = walk.stored[row] ? width - walk.share * Shape::kShare : 0;
    TS_UNROLL
    for (int column = 0; column < Shape::kFolds * Shape::kShare; column += 8) {
      const int place = unfolded<Shape, Shape::kShare>(column);
      own.at[column / 8][row] = load_pair<Shape::kType>(first + place, place < columns);
    }
  }
}

// A split's sums are stored as if it were another batch.
template <class Shape>
TS_FUNCTION void store_own(TS_DEVICE typename Shape::Element* tensor, TS_CONSTANT HeadStrides& strides, int width,
                           TS_THREAD Result<Shape>& sums, float factor, const TS_THREAD Walk& walk,
                           TS_CONSTANT AttentionShared& shared) {
  if (Shape::kOwnsKeys != 0) tensor += row_offset(strides, walk.split * shared.batch, 0, 0);
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    store_row<Shape, Shape::kType>(tensor + own_offset(walk, strides, row) + walk.first_column, sums, row, factor,
                                   walk.stored[row] ? width - walk.first_column : 0);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
