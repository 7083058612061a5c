// A range of the elements of an adapter's hidden activation.
#include "cpu/kernels/dot.h"

#include "core/lora_hidden.h"
#include "core/reduce.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const LoraHiddenCall& call, u64 begin, u64 end) {
  const LoraHiddenShared& shared = call.shared;
  with_types(call.input.type, call.lora_a.type, [&]<int Type, int LoraType>() {
    for (u64 item = begin; item < end; ++item) {
      const F32 sums =
          dot_lanes<Type, LoraType>(elements_of<Type>(call.input) + item / call.rank * shared.width,
                                    elements_of<LoraType>(call.lora_a) + item % call.rank * shared.width, shared.width);
      write(elements_of<kFloat32>(call.hidden) + item, reduce_sum<kWidth>(sums)[0] * shared.scale);
    }
  });
}

}  // namespace tinsmith::TS_LANES
