#pragma once

#include <span>

#include "core/square_sum.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

// What the kernel takes. Its items are the tensor's elements, of which it gets one piece.
struct SquareSumPiece {
  const void* tensor;
  int type;
  SquareSumShared shared;
  float* sum;
};

// Writes the sum of (scale x)^2 over each piece of each tensor; there are square_sum_pieces(tensors) of them.
void square_sum(std::span<const Operand> tensors, float scale, std::span<float> partials,
                const ParallelFor& parallel_for);

}  // namespace tinsmith::cpu
