// The words of block_dialect.h over tensor cores.
//
// A 16-bit operand would round NF4's levels, so each is the sum of two. One look-up gives both parts of both
// codes in a byte.
#pragma once

#include "gpu/kernels/matrix_dialect.h"
#include "gpu/kernels/quarters.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR bool kSpareRegisters = true;

TS_FUNCTION u32 lane_quarter(int lane) { return u32(lane & 3); }
TS_FUNCTION float of_quarter(float value, int quarter, int /*lane*/) { return __shfl_sync(~0U, value, quarter, 4); }
TS_FUNCTION InputRun input_run(int lane, int run) {
  return {u32(lane_row(lane)), (2U * lane_quarter(lane) + u32(run)) * kRowRun};
}

template <int Type, int Bits, bool InPairs = Type != kFloat32 && Bits == kNf4Bits>
struct BlockLevels {
  LevelTable table;
};

// For each byte, its two levels rounded, and what that left over. Each of the 16 lanes that read at once has a copy
// in banks of its own.
template <int Type, int Bits>
struct BlockLevels<Type, Bits, true> {
  enum : int { kCopies = 16 };
  alignas(16) uint2 of[kNf4Count * kNf4Count][kCopies];
};

template <int Type, int Bits>
TS_FUNCTION void fill_block_levels(BlockLevels<Type, Bits>& levels, u32 thread_index) {
  static_assert(kRowThreads == kNf4Count * kNf4Count, "a thread fills one byte's entry");
  const float first = kNf4Levels[thread_index % kNf4Count];
  if constexpr (Type != kFloat32 && Bits == kNf4Bits) {
    const float second = kNf4Levels[thread_index / kNf4Count];
    const Pair<Type> rounded = rounded_pair<Type>(first, second);
    const Pair<Type> rest =
        rounded_pair<Type>(first - value_of<Type>(bits_in(rounded, 0)), second - value_of<Type>(bits_in(rounded, 1)));
    const uint4 twice = {rounded.words[0], rest.words[0], rounded.words[0], rest.words[0]};
    constexpr u32 kStores = BlockLevels<Type, Bits>::kCopies / 2;
    TS_UNROLL
    for (u32 k = 0; k < kStores; ++k)
      reinterpret_cast<uint4*>(levels.of[thread_index])[k ^ thread_index % kStores] = twice;
  } else if (thread_index < kNf4Count) {
    levels.table.levels[thread_index] = first;
  }
}

// (bits & mask) ^ other. The compiler would take two instructions.
TS_FUNCTION u32 mask_and_flip(u32 bits, u32 mask, u32 other) {
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(bits) : "r"(bits), "r"(mask), "r"(other));
  return bits;
}

// The lane's copy of the entry for the k-th byte.
template <int Type>
TS_FUNCTION uint2 entry_of(const BlockLevels<Type, kNf4Bits>& levels, const Quarter<kNf4Bits>& quarter, int k,
                           int lane) {
  constexpr u32 kPitch = sizeof levels.of[0];
  const u32 word = quarter.codes.words[k / 4];
  const u32 scaled = k % 4 == 0 ? word * kPitch : word / ((1U << k % 4 * 8) / kPitch);
  const u32 offset = mask_and_flip(scaled, 0xffU * kPitch, u32(lane) * sizeof(uint2) % kPitch);
  return *reinterpret_cast<const uint2*>(reinterpret_cast<const u8*>(levels.of) + offset);
}

// The levels of two neighbouring int8 codes. Converting integers is slow, so their bits are placed in numbers whose
// last place is one.
template <int Type>
TS_FUNCTION u32 int8_pair(const Quarter<kInt8Bits>& quarter, int pair) {
  const u32 codes = quarter.codes.words[pair / 2];
  constexpr u32 kEach = 0x00010001U;
  const u32 spread = pair % 2 == 0 ? 0x4140U : 0x4342U;
  u32 levels;
  if constexpr (Type == kFloat16) {
    constexpr u32 k1024 = 0x6400U;
    asm("sub.f16x2 %0, %1, %2;"
        : "=r"(levels)
        : "r"(__byte_perm(codes, k1024 >> 8, spread)), "r"((k1024 + 128U) * kEach));
  } else {
    // bf16 has room for seven bits. The eighth chooses between taking away 128 and 256.
    constexpr u32 kOne = 0x3f80U;
    constexpr u32 k128 = 0x4300U;
    constexpr u32 kMinus256 = 0xc380U;
    const u32 both = __byte_perm(codes, k128 >> 8, spread);
    const u32 lifted = both & ~(128U * kEach);
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(levels)
        : "r"(lifted), "r"(kOne * kEach), "r"(mask_and_flip(both, 128U * kEach, kMinus256 * kEach)));
  }
  return levels;
}

// `rows` are the lane's upper and lower one.
template <int Type, int Bits, int Count>
TS_FUNCTION void multiply_block(Fragments* products, const Quarter<Bits>* rows, const Run<Type>* inputs,
                                BlockLevels<Type, Bits>& levels, int lane) {
  if constexpr (Type == kFloat32) {
    TS_UNROLL
    for (int k = 0; k < 2 * kRun; k += 2) {
      Left<Type> left;
      TS_UNROLL
      for (int row = 0; row < 2; ++row) {
        set_left(left, 0, row, level_at(rows[row], k, levels.table), level_at(rows[row], k + 1, levels.table));
      }
      TS_UNROLL
      for (int index = 0; index < Count; ++index) {
        const Run<Type>& run = inputs[2 * index + k / kRun];
        multiply_add<Type>(products + index, left, {{get(run, k % kRun), get(run, k % kRun + 1)}});
      }
    }
  } else if constexpr (Bits == kNf4Bits) {
    // One row at a time. The rests stand where a lower row would, which spares moving them between registers.
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      Fragments parts[Count] = {};
      TS_UNROLL
      for (int pair = 0; pair < kRun; pair += 2) {
        const uint2 first = entry_of(levels, rows[row], pair, lane);
        const uint2 second = entry_of(levels, rows[row], pair + 1, lane);
        const u32 left[4] = {first.x, first.y, second.x, second.y};
        TS_UNROLL
        for (int index = 0; index < Count; ++index)
          tensor_core<Type>(parts[index], left, inputs[2 * index + pair / 4].words + pair % 4);
      }
      TS_UNROLL
      for (int k = 0; k < 2 * Count; ++k)
        products[k / 2].at[row][k % 2] = parts[k / 2].at[0][k % 2] + parts[k / 2].at[1][k % 2];
    }
  } else {
    TS_UNROLL
    for (int pair = 0; pair < kRun; pair += 2) {
      const u32 left[4] = {int8_pair<Type>(rows[0], pair), int8_pair<Type>(rows[1], pair),
                           int8_pair<Type>(rows[0], pair + 1), int8_pair<Type>(rows[1], pair + 1)};
      TS_UNROLL
      for (int index = 0; index < Count; ++index)
        tensor_core<Type>(products[index], left, inputs[2 * index + pair / 4].words + pair % 4);
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
