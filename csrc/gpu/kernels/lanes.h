// On a GPU a lane is a thread, so the lane types of core/reduce.h are scalars.
#pragma once

#include "core/dialect.h"

namespace tinsmith {
namespace TS_LANES {

using F32 = float;
using U32 = u32;

TS_CONSTEXPR int kSimdWidth = 32;

TS_FUNCTION U32 splat(u32 value) { return value; }
TS_FUNCTION F32 splat(float value) { return value; }

// Both take the integer as signed.
TS_FUNCTION F32 to_float(U32 value) { return float(int(value)); }
TS_FUNCTION U32 to_integer(F32 value) { return u32(int(value)); }

TS_FUNCTION U32 min_signed(U32 left, U32 right) { return int(left) < int(right) ? left : right; }
TS_FUNCTION U32 max_signed(U32 left, U32 right) { return int(left) > int(right) ? left : right; }
TS_FUNCTION F32 greater_magnitude(F32 greatest, F32 value) { return maximum(greatest, magnitude(value)); }

// Of the lanes that this thread computes for, which is one.
TS_FUNCTION bool any_lane(U32 value) { return value != 0U; }

}  // namespace TS_LANES
}  // namespace tinsmith
