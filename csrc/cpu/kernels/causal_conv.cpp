// A causal convolution over a range of items.
#include "cpu/kernels/stretches.h"

#include "core/causal_conv.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const CausalConvCall& call, u64 begin, u64 end) {
  const CausalConvShared shared = call.shared;  // a copy, which the stores cannot alias
  with_types(call.x.type, call.weight.type, [&]<int Type, int WeightType>() {
    const ConvTensors<Type, WeightType> tensors{.x = elements_of<Type>(call.x),
                                                .weight = elements_of<WeightType>(call.weight),
                                                .bias = static_cast<Stored<WeightType>*>(call.bias),
                                                .segments = static_cast<int*>(call.segments),
                                                .grad_output = static_cast<Stored<Type>*>(call.grad_output),
                                                .output = static_cast<Stored<Type>*>(call.output),
                                                .state = static_cast<Stored<Type>*>(call.state),
                                                .sums = static_cast<Stored<kFloat32>*>(call.sums)};
    for (u64 item = begin; item < end; ++item) convolve(tensors, shared, item, 0);
  });
}

}  // namespace tinsmith::TS_LANES
