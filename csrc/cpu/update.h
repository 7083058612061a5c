#pragma once

#include "core/update.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

// What the kernel takes. Its items are the tensor's elements, from a multiple of the block size on.
struct UpdateSlice {
  void* weights;
  const void* gradients;
  void* first;
  void* second;
  int weight_type;
  int gradient_type;
  int bits;
  int moments;
  UpdateItem item;
  UpdateShared shared;
  bool* non_finite;  // becomes whether a gradient was
};

// Returns whether a gradient was non-finite.
bool update(const UpdateCall& call, const ParallelFor& parallel_for);

}  // namespace tinsmith::cpu
