#pragma once

#include "core/quantize.h"
#include "core/update.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

// What the kernel takes. Its items are the tensor's elements, from a multiple of the block size on.
struct UpdateSlice {
  void* weights;
  const void* gradients;
  void* first;
  void* second;
  const float* factors;
  u64 window;  // the element that `weights` and `gradients` begin with
  int weight_type;
  int gradient_type;
  int bits;
  int moments;
  UpdateDispatch dispatch;
  UpdateShared shared;
  bool* non_finite;  // becomes whether a gradient was
};

// Likewise, from a multiple of the weight's group on.
struct Int8UpdateSlice {
  UpdateSlice slice;
  QuantizedLayout shape;
  u64 ninth_bits_offset;
};

// Returns whether a gradient was non-finite.
bool update(const UpdateCall& call, const ParallelFor& parallel_for);

}  // namespace tinsmith::cpu
