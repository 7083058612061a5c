// A rotary position embedding, which rotates pairs of channels.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR u32 kRopeHeads = 4;  // that a GPU thread turns by the same angles

// In elements. Channels are contiguous.
struct RopeStrides {
  u64 batch;
  u64 head;
  u64 position;
};

struct RopeShared {
  RopeStrides input;
  RopeStrides output;  // work follows its order in memory
  RopeStrides table;   // of cos and sin alike
  u32 heads;
  u32 length;
  u32 width;
  u32 pairs;
  u32 interleaved;
  float direction;  // -1 turns back, which is the backward pass
};

// A GPU's row is one position of kRopeHeads heads. It has two threads for each run of angles, and one for each run of
// the channels that pass through. The shape is the item's, so that queries and keys share a launch.
struct RopeItem {
  RopeShared shape;
  RowSlice rows;
  u32 angle_runs;
  u32 row_threads;
};

struct RopeBatch {
  u64 unused;
};

}  // namespace tinsmith

#ifdef TS_LANES
namespace tinsmith {
namespace TS_LANES {

struct ChannelPair {
  F32 first;
  F32 second;
};

TS_FUNCTION ChannelPair turned(ChannelPair pair, F32 cosine, F32 sine) {
  const ChannelPair result = {fused(pair.first, cosine, -(pair.second * sine)),
                              fused(pair.second, cosine, pair.first * sine)};
  return result;
}

struct RopePlace {
  u64 batch;
  u32 head;
  u32 position;
};

TS_FUNCTION u64 offset_at(TS_CONSTANT RopeStrides& strides, RopePlace place) {
  return place.batch * strides.batch + place.head * strides.head + place.position * strides.position;
}

// Counts through the output in the order of its memory.
template <class Index>
TS_FUNCTION RopePlace place_of(Index row, u32 heads, TS_CONSTANT RopeShared& shared) {
  const bool heads_inner = shared.output.head < shared.output.position;
  const u32 inner_size = heads_inner ? heads : shared.length;
  const u32 outer_size = heads_inner ? shared.length : heads;
  const u32 inner = u32(row % inner_size);
  const u32 outer = u32(row / inner_size % outer_size);
  const RopePlace place = {row / inner_size / outer_size, heads_inner ? inner : outer, heads_inner ? outer : inner};
  return place;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// The tables are of the input's type, or fp32.
struct RopeCall {
  Operand input{};
  Operand cos{};
  Operand sin{};
  Operand output{};
  u64 batch = 0;
  RopeShared shared{};

  // An item is one head at one position.
  [[nodiscard]] Work work() const { return {"rope", batch * shared.heads * shared.length, shared.width}; }
};

}  // namespace tinsmith
#endif  // TS_HOST
