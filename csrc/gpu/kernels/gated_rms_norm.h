// A gated root-mean-square normalisation. A SIMD group does a band of rows.
#pragma once

#include "gpu/kernels/stretches.h"
// This is written over the stretches above.
#include "core/gated_rms_norm.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type, int WeightType>
TS_FUNCTION void gated_rms_norm(const TS_DEVICE Stored<Type>* x, const TS_DEVICE Stored<Type>* gate,
                                const TS_DEVICE Stored<WeightType>* weight, const TS_DEVICE Stored<Type>* grad_output,
                                TS_DEVICE Stored<Type>* output, TS_DEVICE Stored<Type>* grad_gate,
                                TS_DEVICE Stored<kFloat32>* sums, TS_CONSTANT GatedNormShared& shared,
                                TS_CONSTANT RowSlice& slice, u32 group, u32 thread_index) {
  const GatedNormTensors<Type, WeightType> tensors = {x, gate, weight, grad_output, output, grad_gate, sums};
  const StretchPlace place = stretch_place(slice, group, thread_index);
  if (place.wanted) gated_norm_band(tensors, shared, place.item, place.lane);
}

}  // namespace TS_LANES
}  // namespace tinsmith
