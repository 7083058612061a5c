// The routing of a mixture of experts: a stable sort of token-expert pairs by expert.
//
// Pair p is choice p % choices of token p / choices. A routing is an array of 32-bit words: where each expert's pairs
// start in the sorted order, and then that order. After the experts comes one more, which gets each pair whose index
// names none; its outputs are zero. Activations never move: the matmuls read and write their rows through the order.
#pragma once

#include "core/rows.h"

namespace tinsmith {

struct RoutingShape {
  u32 experts;
  u32 pairs;
};

TS_CONSTEXPR u32 kExtraStarts = 2;  // of the pairs without an expert, and of the end

}  // namespace tinsmith

#ifdef TS_LANES
namespace tinsmith {
namespace TS_LANES {

// A negative index is a large one here.
TS_FUNCTION u32 expert_named(u64 index, RoutingShape shape) {
  return index < shape.experts ? u32(index) : shape.experts;
}

// `Words` is a pointer, in a GPU's address space or none. The bounds keep even a damaged routing inside the tensors.
template <class Words>
TS_FUNCTION u32 start_of(Words routing, RoutingShape shape, u32 expert) {
  const u32 start = routing[expert];
  return start < shape.pairs ? start : shape.pairs;
}

template <class Words>
TS_FUNCTION u32 pair_at(Words routing, RoutingShape shape, u32 place) {
  const u32 pair = routing[shape.experts + kExtraStarts + place];
  return pair < shape.pairs ? pair : 0U;
}

// Some neighbours in the sorted order, all of one expert.
struct ExpertPairs {
  u32 expert;
  u32 first;
  u32 count;
};

template <class Words>
TS_FUNCTION ExpertPairs pairs_of(Words routing, RoutingShape shape, u32 expert) {
  const u32 first = start_of(routing, shape, expert);
  const u32 end = start_of(routing, shape, expert + 1U);
  const ExpertPairs pairs = {expert, first, end > first ? end - first : 0U};
  return pairs;
}

// The last expert for which start / rows + spare * expert is not past `index`.
template <class Words>
TS_FUNCTION u32 find_expert(Words routing, RoutingShape shape, u32 index, u32 rows, u32 spare) {
  u32 low = 0U;
  u32 high = shape.experts;
  while (low < high) {
    const u32 middle = (low + high + 1U) / 2U;
    if (start_of(routing, shape, middle) / rows + spare * middle <= index) {
      low = middle;
    } else {
      high = middle - 1U;
    }
  }
  return low;
}

// Each expert's pairs are cut into tiles of `rows`. The host cannot know how many there are, so an expert's tiles are
// numbered from start / rows + expert on. That leaves room for all of them, and at most one empty tile for each expert.
template <class Words>
TS_FUNCTION ExpertPairs tile_pairs(Words routing, RoutingShape shape, u32 tile, u32 rows) {
  const ExpertPairs all = pairs_of(routing, shape, find_expert(routing, shape, tile, rows, 1U));
  const u32 before = (tile - all.first / rows - all.expert) * rows;
  const u32 left = all.count > before ? all.count - before : 0U;
  const ExpertPairs pairs = {all.expert, all.first + before, left < rows ? left : rows};
  return pairs;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// Of `tile_pairs`, the empty ones too.
constexpr u64 tile_count(RoutingShape shape, u64 rows) { return shape.pairs / rows + shape.experts + 1; }

struct ExpertSortCall {
  void* indices = nullptr;  // int64, for each pair
  void* routing = nullptr;
  RoutingShape shape{};

  // A CPU's counting sort is too short to share.
  [[nodiscard]] Work work() const { return {"expert_sort", 1, u64{shape.pairs} + 1}; }
};

}  // namespace tinsmith
#endif  // TS_HOST
