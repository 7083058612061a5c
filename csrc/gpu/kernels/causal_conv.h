// A causal convolution. A SIMD group does an item.
#pragma once

#include "gpu/kernels/stretches.h"
// This is written over the stretches above.
#include "core/causal_conv.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type, int WeightType>
TS_FUNCTION void causal_conv(const TS_DEVICE Stored<Type>* x, const TS_DEVICE Stored<WeightType>* weight,
                             const TS_DEVICE Stored<WeightType>* bias, const TS_DEVICE int* segments,
                             const TS_DEVICE Stored<Type>* grad_output, TS_DEVICE Stored<Type>* output,
                             TS_DEVICE Stored<Type>* state, TS_DEVICE Stored<kFloat32>* sums,
                             TS_CONSTANT CausalConvShared& shared, TS_CONSTANT RowSlice& slice, u32 group,
                             u32 thread_index) {
  const ConvTensors<Type, WeightType> tensors = {x, weight, bias, segments, grad_output, output, state, sums};
  const StretchPlace place = stretch_place(slice, group, thread_index);
  if (place.wanted) convolve(tensors, shared, place.item, place.lane);
}

}  // namespace TS_LANES
}  // namespace tinsmith
