// F32 and U32 as compiler vectors of TS_WIDTH lanes, and what plain operators can do with them. Each instruction
// set's header includes this one and adds what needs intrinsics.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/dialect.h"

namespace tinsmith::TS_LANES {

inline constexpr int kWidth = TS_WIDTH;

using F32 = float __attribute__((vector_size(4 * kWidth)));
using U32 = u32 __attribute__((vector_size(4 * kWidth)));
using I32 = std::int32_t __attribute__((vector_size(4 * kWidth)));

template <class To, class From>
TS_FUNCTION To cast(From value) {
  return __builtin_bit_cast(To, value);
}

// Unaligned, and free of aliasing rules.
template <class Value>
TS_FUNCTION Value read(const void* source) {
  Value value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class Value>
TS_FUNCTION void write(void* target, Value value) {
  std::memcpy(target, &value, sizeof value);
}

TS_FUNCTION F32 as_float(U32 bits) { return cast<F32>(bits); }
TS_FUNCTION U32 as_bits(F32 value) { return cast<U32>(value); }
TS_FUNCTION U32 splat(u32 value) { return U32{} + value; }
TS_FUNCTION F32 splat(float value) { return value - F32{}; }

// Both take the integer as signed.
TS_FUNCTION F32 to_float(U32 value) { return __builtin_convertvector(cast<I32>(value), F32); }
TS_FUNCTION U32 to_integer(F32 value) { return cast<U32>(__builtin_convertvector(value, I32)); }

TS_FUNCTION U32 min_signed(U32 left, U32 right) {
  const I32 a = cast<I32>(left);
  const I32 b = cast<I32>(right);
  return cast<U32>(a < b ? a : b);
}

TS_FUNCTION U32 max_signed(U32 left, U32 right) {
  const I32 a = cast<I32>(left);
  const I32 b = cast<I32>(right);
  return cast<U32>(a > b ? a : b);
}

// max(greatest, |value|), for a `greatest` that is not negative.
TS_FUNCTION F32 greater_magnitude(F32 greatest, F32 value) {
  return as_float(max_signed(as_bits(greatest), as_bits(value) & 0x7fffffffU));
}

TS_FUNCTION F32 quotient(F32 dividend, F32 divisor) { return dividend / divisor; }

TS_FUNCTION U32 lane_indices() {
  U32 indices{};
  for (int lane = 0; lane < kWidth; ++lane) indices[lane] = static_cast<u32>(lane);
  return indices;
}

TS_FUNCTION U32 load(const u32* source) { return read<U32>(source); }
TS_FUNCTION void store(u32* target, U32 value) { write(target, value); }

}  // namespace tinsmith::TS_LANES
