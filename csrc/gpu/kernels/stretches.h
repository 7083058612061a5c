// A stretch is as many neighbours as there are lanes: here, one for each thread of a SIMD group.
//
// cpu/kernels/stretches.h has the same words for a vector, so a whole loop that is written in them serves both. The
// threads of a SIMD group pass the same arguments, but for `lane`.
#pragma once

#include "gpu/kernels/lanes.h"
// These are written over the lanes above.
#include "core/nearest.h"
#include "core/reduce.h"
#include "core/rows.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kStretchLanes = 32;
TS_CONSTEXPR u32 kStretchesAhead = 4;    // to read before the first is used, since a thread runs in order
TS_CONSTEXPR u32 kStretchesAbreast = 2;  // that share the arithmetic of their addresses

TS_FUNCTION u32 left_of(u32 width, u32 at) { return at < width ? width - at : 0U; }

// Lanes from `count` on are zero.
template <int Type>
TS_FUNCTION F32 read_stretch(const TS_DEVICE Stored<Type>* first, u32 count, u32 lane, u32 stride = 1U) {
  return value_of<Type>(lane < count ? u32(first[lane * stride]) : 0U);
}

template <int Type>
TS_FUNCTION void write_stretch(TS_DEVICE Stored<Type>* first, u32 count, u32 lane, F32 values, u32 stride = 1U) {
#ifdef TS_CONVERTS_BFLOAT_PAIRS
  const u32 bits = Type == kBFloat16 ? to_bfloat_pair(values, 0.0F) : nearest<Type>(values);
#else
  const u32 bits = nearest<Type>(values);
#endif
  if (lane < count) first[lane * stride] = Stored<Type>(bits);
}

// Every lane gets the same value.
TS_FUNCTION F32 read_shared(const TS_DEVICE Stored<kFloat32>* source) { return as_float(*source); }
TS_FUNCTION F32 stretch_sum(F32 values) { return reduce_sum<kSimdWidth>(values); }

// Of a kernel in which each SIMD group does one item of a slice. Past the slice's end, `wanted` is false.
struct StretchPlace {
  u64 item;
  u32 lane;
  bool wanted;
};

TS_FUNCTION StretchPlace stretch_place(TS_CONSTANT RowSlice& slice, u32 group, u32 thread_index) {
  const u32 index = group * kStretchItems + thread_index / kStretchLanes;
  const StretchPlace place = {slice.first + index, thread_index % kStretchLanes, index < slice.count};
  return place;
}

}  // namespace TS_LANES
}  // namespace tinsmith
