// A gated root-mean-square normalisation over a range of bands.
#include "cpu/kernels/stretches.h"

#include "core/gated_rms_norm.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const GatedNormCall& call, u64 begin, u64 end) {
  const GatedNormShared shared = call.shared;  // a copy, which the stores cannot alias
  with_types(call.x.type, call.weight.type, [&]<int Type, int WeightType>() {
    const GatedNormTensors<Type, WeightType> tensors{.x = elements_of<Type>(call.x),
                                                     .gate = static_cast<Stored<Type>*>(call.gate),
                                                     .weight = elements_of<WeightType>(call.weight),
                                                     .grad_output = static_cast<Stored<Type>*>(call.grad_output),
                                                     .output = static_cast<Stored<Type>*>(call.output),
                                                     .grad_gate = static_cast<Stored<Type>*>(call.grad_gate),
                                                     .sums = static_cast<Stored<kFloat32>*>(call.sums)};
    for (u64 band = begin; band < end; ++band) gated_norm_band(tensors, shared, band, 0);
  });
}

}  // namespace tinsmith::TS_LANES
