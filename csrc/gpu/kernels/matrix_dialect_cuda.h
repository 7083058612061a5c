// The words of matrix_dialect.h over the tensor cores of compute capability 8.0 and later.
#pragma once

#include "gpu/kernels/fragments.h"

namespace tinsmith {
namespace TS_LANES {

TS_FUNCTION int lane_row(int lane) { return lane >> 2; }
TS_FUNCTION int lane_column(int lane) { return 2 * (lane & 3); }
TS_CONSTEXPR int kRowPartner = 2;

template <int Type>
TS_FUNCTION Pair<Type> rounded_pair(float first, float second) {
  Pair<Type> pair;
  if constexpr (Type == kBFloat16) {
    pair.words[0] = to_bfloat_pair(first, second);
  } else if constexpr (Type == kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair.words[0]) : "f"(second), "f"(first));
  } else {
    pair = {{as_bits(first), as_bits(second)}};
  }
  return pair;
}

template <int Type>
struct Left {
  Pair<Type> at[Pair<Type>::kSide / 8][2];
};

// Here a lane's two neighbours lie one above the other.
template <int Type>
struct Right {
  u32 words[Type == kFloat32 ? 2 : 4];
};

template <int Type>
TS_FUNCTION void set_left(Left<Type>& left, int column, int row, Pair<Type> pair) {
  left.at[column][row] = pair;
}

template <int Type>
TS_FUNCTION void set_left(Left<Type>& left, int column, int row, float first, float second) {
  left.at[column][row] = rounded_pair<Type>(first, second);
}

TS_FUNCTION u32 group_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <int Type, bool Transposed>
TS_FUNCTION Right<Type> load_right(const Stored<Type>* corner, int pitch, int lane) {
  Right<Type> right;
  u32* const words = right.words;
  if constexpr (Type == kFloat32) {
    const int down = lane_column(lane);
    const int across = lane_row(lane);
    const u32* const first = corner + (Transposed ? across * pitch + down : down * pitch + across);
    right = {{first[0], first[Transposed ? 1 : pitch]}};
  } else if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(group_address(corner) + 2 * (((lane & 7) + (lane >> 4) * 8) * pitch + (lane & 8))));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(group_address(corner) + 2 * ((lane & 15) * pitch + (lane >> 4) * 8)));
  }
  return right;
}

template <int Type, bool Transposed>
TS_FUNCTION Left<Type> load_left(const Stored<Type>* corner, int pitch, int lane) {
  Left<Type> left;
  if constexpr (Type == kFloat32) {
    TS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int down = 8 * row + lane_row(lane);
      const u32* const first =
          corner + (Transposed ? lane_column(lane) * pitch + down : down * pitch + lane_column(lane));
      left.at[0][row] = {{first[0], first[Transposed ? pitch : 1]}};
    }
  } else if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(left.at[0][0].words[0]), "=r"(left.at[0][1].words[0]), "=r"(left.at[1][0].words[0]),
                   "=r"(left.at[1][1].words[0])
                 : "r"(group_address(corner) + 2 * (((lane & 7) + (lane >> 4) * 8) * pitch + (lane & 8))));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(left.at[0][0].words[0]), "=r"(left.at[0][1].words[0]), "=r"(left.at[1][0].words[0]),
                   "=r"(left.at[1][1].words[0])
                 : "r"(group_address(corner) + 2 * ((lane & 15) * pitch + (lane >> 4) * 8)));
  }
  return left;
}

#define TS_MMA(shape_and_types)                                                                              \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum.at[0][0]), "+f"(sum.at[0][1]), "+f"(sum.at[1][0]), "+f"(sum.at[1][1])                       \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

template <int Type>
TS_FUNCTION void tensor_core(Fragments& sum, const u32* left, const u32* right) {
  if constexpr (Type == kBFloat16) TS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (Type == kFloat16) TS_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (Type == kFloat32) TS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

// Tensor cores read 11 bits of a float, so each is split in two, and three products give nearly all 24.
template <int Count>
TS_FUNCTION void split_floats(u32 (&high)[Count], u32 (&low)[Count]) {
  TS_UNROLL
  for (int k = 0; k < Count; ++k) {
    const float whole = as_float(high[k]);
    // Volatile, or the halves of the own rows are hoisted out of the loop and take twice the registers.
    asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[k]) : "f"(whole));
    low[k] = as_bits(whole - as_float(high[k]));
  }
}

template <int Type>
TS_FUNCTION void multiply_add(Fragments* sums, Left<Type> left, Right<Type> right) {
  if constexpr (Type == kFloat32) {
    // The instruction takes a lane's two elements for columns c and c + 4. Both operands are permuted alike.
    u32 high[4] = {left.at[0][0].words[0], left.at[0][1].words[0], left.at[0][0].words[1], left.at[0][1].words[1]};
    u32 low[4];
    u32 right_low[2];
    split_floats(high, low);
    split_floats(right.words, right_low);
    Fragments product = {};  // apart from the long sum, which tensor cores would truncate at every step
    tensor_core<Type>(product, low, right.words);
    tensor_core<Type>(product, high, right_low);
    tensor_core<Type>(product, high, right.words);
    TS_UNROLL
    for (int k = 0; k < 4; ++k) sums[0].at[k / 2][k % 2] += product.at[k / 2][k % 2];
  } else {
    const u32 words[4] = {left.at[0][0].words[0], left.at[0][1].words[0], left.at[1][0].words[0],
                          left.at[1][1].words[0]};
    tensor_core<Type>(sums[0], words, right.words);
    tensor_core<Type>(sums[1], words, right.words + 2);
  }
}

TS_FUNCTION void start_copy(uint4* target, const uint4* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(group_address(target)), "l"(source),
               "r"(wanted ? 16 : 0)
               : "memory");
}

TS_FUNCTION void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

TS_FUNCTION void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
TS_FUNCTION void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace TS_LANES
}  // namespace tinsmith
