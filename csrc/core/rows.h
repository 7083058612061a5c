// What the scalars of the ops that work row by row have in common.
#pragma once

#include "core/types.h"

namespace tinsmith {

TS_CONSTEXPR u32 kRowThreads = 256;  // of a GPU group
TS_CONSTEXPR u32 kRowRun = 8;        // neighbours that a GPU thread moves at once

// What a GPU group does at once, if a SIMD group does one: see gpu/kernels/stretches.h.
TS_CONSTEXPR u32 kStretchItems = kRowThreads / 32;

// One GPU dispatch's part of a call.
struct RowSlice {
  u64 first;
  u32 count;
  u32 wide;  // whether every row of every tensor is aligned for 16-byte access
};

}  // namespace tinsmith
