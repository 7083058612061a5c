// The products of two rows.
#pragma once

#include "cpu/kernels/rows.h"

namespace tinsmith::TS_LANES {

// The lanes add up to the dot product.
template <int Left, int Right>
TS_FUNCTION F32 dot_lanes(const Stored<Left>* left, const Stored<Right>* right, u64 width) {
  F32 sums{};
  each_stretch(width, [&](u64 column, u64 count) TS_INLINED {
    sums = fused(read_values<Left>(left + column, count), read_values<Right>(right + column, count), sums);
  });
  return sums;
}

}  // namespace tinsmith::TS_LANES
