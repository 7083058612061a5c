// The words of matrix_dialect.h over simdgroup_matrix. Operands are widened to float, which every Apple GPU multiplies.
#pragma once

#include "gpu/kernels/fragments.h"

namespace tinsmith {
namespace TS_LANES {

// Apple does not specify this layout. MLX and torch rely on it, and the self-test probes it.
TS_FUNCTION int lane_row(int lane) { return (lane >> 2 & 4) + (lane >> 1 & 3); }
TS_FUNCTION int lane_column(int lane) { return (lane >> 1 & 4) + 2 * (lane & 1); }
TS_CONSTEXPR int kRowPartner = 8;

// As value_of, but with the hardware's conversion of fp16: every operand of every matmul passes through here.
template <int Type>
TS_FUNCTION float operand_value(u32 bits) {
  return Type == kFloat16 ? float(as_type<half>(u16(bits))) : value_of<Type>(bits);
}

template <int Type>
TS_FUNCTION Pair<Type> rounded_pair(float first, float second) {
  Pair<Type> pair = {};
  pair.words[0] = nearest<Type>(first);
  pair.words[Pair<Type>::kWords - 1] |= nearest<Type>(second) << (Type == kFloat32 ? 0 : 16);
  return pair;
}

template <int Type>
struct Left {
  Fragments columns[Pair<Type>::kSide / 8];
};

template <int Type>
struct Right {
  float at[Pair<Type>::kSide / 8][Pair<Type>::kSide / 8][2];
};

template <int Type>
TS_FUNCTION void set_left(TS_THREAD Left<Type>& left, int column, int row, float first, float second) {
  left.columns[column].at[row][0] = first;
  left.columns[column].at[row][1] = second;
}

template <int Type>
TS_FUNCTION void set_left(TS_THREAD Left<Type>& left, int column, int row, Pair<Type> pair) {
  set_left(left, column, row, operand_value<Type>(bits_in(pair, 0)), operand_value<Type>(bits_in(pair, 1)));
}

template <int Type, bool Transposed>
TS_FUNCTION Right<Type> load_right(const TS_GROUP Stored<Type>* corner, int pitch, int lane) {
  Right<Type> right;
  TS_UNROLL
  for (int row = 0; row < Pair<Type>::kSide / 8; ++row) {
    TS_UNROLL
    for (int column = 0; column < Pair<Type>::kSide / 8; ++column) {
      const int down = 8 * row + lane_row(lane);
      const int across = 8 * column + lane_column(lane);
      const TS_GROUP Stored<Type>* first = corner + (Transposed ? across * pitch + down : down * pitch + across);
      right.at[row][column][0] = operand_value<Type>(u32(first[0]));
      right.at[row][column][1] = operand_value<Type>(u32(first[Transposed ? pitch : 1]));
    }
  }
  return right;
}

template <int Type, bool Transposed>
TS_FUNCTION Left<Type> load_left(const TS_GROUP Stored<Type>* corner, int pitch, int lane) {
  Left<Type> left;
  TS_UNROLL
  for (int piece = 0; piece < Pair<Type>::kSide / 4; ++piece) {
    const int down = 8 * (piece % 2) + lane_row(lane);
    const int across = 8 * (piece / 2) + lane_column(lane);
    const TS_GROUP Stored<Type>* first = corner + (Transposed ? across * pitch + down : down * pitch + across);
    set_left(left, piece / 2, piece % 2, operand_value<Type>(u32(first[0])),
             operand_value<Type>(u32(first[Transposed ? pitch : 1])));
  }
  return left;
}

TS_FUNCTION metal::simdgroup_float8x8 as_matrix(const TS_THREAD float* neighbours) {
  metal::simdgroup_float8x8 matrix;
  matrix.thread_elements()[0] = neighbours[0];
  matrix.thread_elements()[1] = neighbours[1];
  return matrix;
}

template <int Type>
TS_FUNCTION void multiply_add(TS_THREAD Fragments* sums, Left<Type> left, Right<Type> right) {
  TS_UNROLL
  for (int piece = 0; piece < Pair<Type>::kSide / 4; ++piece) {
    const int row = piece % 2;
    const int column = piece / 2;
    metal::simdgroup_float8x8 sum = as_matrix(sums[column].at[row]);
    TS_UNROLL
    for (int inner = 0; inner < Pair<Type>::kSide / 8; ++inner) {
      metal::simdgroup_float8x8 first = as_matrix(left.columns[inner].at[row]);
      metal::simdgroup_float8x8 second = as_matrix(right.at[inner][column]);
      metal::simdgroup_multiply_accumulate(sum, first, second, sum);
    }
    sums[column].at[row][0] = sum.thread_elements()[0];
    sums[column].at[row][1] = sum.thread_elements()[1];
  }
}

// Zeros arrive unless the source is `wanted`.
TS_FUNCTION void start_copy(TS_GROUP uint4* target, const TS_DEVICE uint4* source, bool wanted) {
  uint4 words = {0U, 0U, 0U, 0U};
  if (wanted) words = *source;
  *target = words;
}

TS_FUNCTION void await_copies() {}
TS_FUNCTION void end_copies() {}

template <int Pending>
TS_FUNCTION void await_copies_but() {}

}  // namespace TS_LANES
}  // namespace tinsmith
