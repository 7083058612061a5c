// Lanes for any processor, without intrinsics.
#pragma once

#define TS_WIDTH 4
#include "cpu/simd/vectors.h"

namespace tinsmith::TS_LANES {

using Bytes = u8 __attribute__((vector_size(kWidth)));
using Shorts = u16 __attribute__((vector_size(2 * kWidth)));

TS_FUNCTION U32 load(const u8* source) { return __builtin_convertvector(read<Bytes>(source), U32); }
TS_FUNCTION U32 load(const u16* source) { return __builtin_convertvector(read<Shorts>(source), U32); }
TS_FUNCTION void store(u8* target, U32 value) { write(target, __builtin_convertvector(value, Bytes)); }
TS_FUNCTION void store(u16* target, U32 value) { write(target, __builtin_convertvector(value, Shorts)); }

TS_FUNCTION F32 fused(F32 left, F32 right, F32 addend) { return left * right + addend; }
TS_FUNCTION F32 minimum(F32 left, F32 right) { return left < right ? left : right; }
TS_FUNCTION F32 maximum(F32 left, F32 right) { return left > right ? left : right; }

TS_FUNCTION F32 square_root(F32 value) {
  for (int lane = 0; lane < kWidth; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
}

TS_FUNCTION F32 inverse_root_estimate(F32 value) { return 1.0F / square_root(value); }

// Of a table of 16.
TS_FUNCTION F32 look_up(const float* table, U32 index) {
  return F32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

TS_FUNCTION bool any_lane(U32 value) { return (value[0] | value[1] | value[2] | value[3]) != 0; }

TS_FUNCTION U32 exchange(U32 value, int distance) {
  return U32{value[distance], value[1 ^ distance], value[2 ^ distance], value[3 ^ distance]};
}

}  // namespace tinsmith::TS_LANES
