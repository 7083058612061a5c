// The words of gpu/kernels/stretches.h, where a stretch is a vector and `lane` means nothing.
#pragma once

#include "cpu/kernels/rows.h"

#include "core/reduce.h"

namespace tinsmith::TS_LANES {

inline constexpr u32 kStretchLanes = kWidth;
inline constexpr u32 kStretchesAhead = 1;
inline constexpr u32 kStretchesAbreast = 1;

TS_FUNCTION u32 left_of(u32 width, u32 at) { return at < width ? width - at : 0U; }

template <int Type>
TS_FUNCTION F32 read_stretch(const Stored<Type>* first, u32 count, u32 /*lane*/, u32 stride = 1) {
  if (stride == 1 && count >= kStretchLanes) return value_of<Type>(load(first));
  Stored<Type> staged[kWidth] = {};
  for (u64 k = 0; k < count && k < kStretchLanes; ++k) staged[k] = first[k * stride];
  return value_of<Type>(load(staged));
}

template <int Type>
TS_FUNCTION void write_stretch(Stored<Type>* first, u32 count, u32 /*lane*/, F32 values, u32 stride = 1) {
  const U32 bits = nearest<Type>(values);
  if (stride == 1 && count >= kStretchLanes) return store(first, bits);
  Stored<Type> staged[kWidth];
  store(staged, bits);
  for (u64 k = 0; k < count && k < kStretchLanes; ++k) first[k * stride] = staged[k];
}

TS_FUNCTION F32 read_shared(const Stored<kFloat32>* source) { return splat(read<float>(source)); }
TS_FUNCTION F32 stretch_sum(F32 values) { return reduce_sum<kWidth>(values); }

}  // namespace tinsmith::TS_LANES
