// Reductions over `Lanes` neighbouring lanes, a power of two.
//
// Headers in the TS_LANES namespace are written over two types, F32 and U32, and a few functions on them. On a GPU
// they are one thread's scalars (gpu/kernels/dialect_*.h); on a CPU they are SIMD vectors (cpu/simd/). Each back end
// has its own namespace, so that the linker never swaps one instruction set's copy of a function for another's.
#pragma once

#include "core/dialect.h"

namespace tinsmith {
namespace TS_LANES {

// Each returns the result in every one of those lanes.

template <int Lanes>
TS_FUNCTION U32 reduce_max_signed(U32 value) {
  TS_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value = max_signed(value, exchange(value, distance));
  return value;
}

template <int Lanes>
TS_FUNCTION U32 reduce_min_signed(U32 value) {
  TS_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value = min_signed(value, exchange(value, distance));
  return value;
}

template <int Lanes>
TS_FUNCTION F32 reduce_sum(F32 value) {
  TS_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value += as_float(exchange(as_bits(value), distance));
  return value;
}

}  // namespace TS_LANES
}  // namespace tinsmith
