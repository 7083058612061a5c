// Sorts the pairs by expert. A group finds one expert's pairs, and counts those of all earlier experts itself, so that
// groups share nothing. A thread has a stretch of the pairs, which keeps the sort stable.
#pragma once

#include "gpu/kernels/lanes.h"
// This is written over the lanes above.
#include "core/expert_sort.h"

namespace tinsmith {
namespace TS_LANES {

struct SortCounts {
  u32 earlier[kRowThreads];
  u32 own[kRowThreads];
};

// The item's rows are experts.
TS_FUNCTION void expert_sort(const TS_DEVICE u64* indices, TS_DEVICE u32* routing, TS_CONSTANT RoutingShape& shared,
                             TS_CONSTANT RowSlice& item, TS_GROUP SortCounts& counts, u32 group, u32 thread_index) {
  const RoutingShape shape = {shared.experts, shared.pairs};
  const u32 expert = u32(item.first) + group;
  const u32 stretch = (shape.pairs + kRowThreads - 1U) / kRowThreads;
  const u32 first = thread_index * stretch;
  const u32 end = first + stretch < shape.pairs ? first + stretch : shape.pairs;
  u32 earlier = 0U;
  u32 own = 0U;
  for (u32 pair = first; pair < end; ++pair) {
    const u32 named = expert_named(indices[pair], shape);
    earlier += u32(named < expert);
    own += u32(named == expert);
  }
  counts.earlier[thread_index] = earlier;
  counts.own[thread_index] = own;
  group_barrier();

  u32 place = 0U;
  for (u32 other = 0; other < kRowThreads; ++other) {
    place += counts.earlier[other] + (other < thread_index ? counts.own[other] : 0U);
  }
  if (thread_index == 0U) routing[expert] = place;
  if (thread_index == 0U && expert == shape.experts) routing[expert + 1U] = shape.pairs;
  for (u32 pair = first; own != 0U && pair < end; ++pair) {
    if (expert_named(indices[pair], shape) == expert) routing[shape.experts + kExtraStarts + place++] = pair;
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
