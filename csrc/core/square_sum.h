// A sum of squares, the first half of clipping by the global norm.
#pragma once

#include "core/types.h"

namespace tinsmith {

// Each piece of this many elements gives one fp32 partial sum, whatever the thread count; the host adds those in fp64.
TS_CONSTEXPR u32 kSquareSumPiece = 65536;
TS_CONSTEXPR u32 kSquareSumThreads = 256;  // of a GPU group, which sums one piece

struct SquareSumShared {
  float scale;  // applied before squaring
  u32 padding;
  Layout layout;
};

struct SquareSumItem {
  u64 start;  // the slice's first element
  u64 count;  // the whole tensor's elements
  u32 first_partial;
  u32 wide;  // whether the tensor is contiguous and aligned for 16-byte access
};

}  // namespace tinsmith

#ifdef TS_HOST
#include <span>

#include "core/operand.h"

namespace tinsmith {

inline u64 square_sum_pieces(std::span<const Operand> tensors) {
  u64 pieces = 0;
  for (const Operand& tensor : tensors) pieces += divide_up(tensor.count, kSquareSumPiece);
  return pieces;
}

}  // namespace tinsmith
#endif  // TS_HOST
