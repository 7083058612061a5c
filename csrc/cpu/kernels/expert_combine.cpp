// Combines the experts' outputs for a range of tokens.
#include "cpu/kernels/rows.h"

#include "core/expert_combine.h"
#include "core/reduce.h"

namespace tinsmith::TS_LANES {
namespace {

template <int WeightType>
TS_FUNCTION F32 weight_of(const ExpertCombineCall& call, u64 pair) {
  if (call.shared.weighted == 0) return splat(1.0F);
  return value_of<WeightType>(splat(u32{elements_of<WeightType>(call.weights)[pair]}));
}

template <int Type, int WeightType>
void combine(const ExpertCombineCall& call, u64 token) {
  const u64 width = call.shared.width;
  const u64 choices = call.shared.choices;
  each_stretch(width, [&](u64 at, u64 count) TS_INLINED {
    F32 sum = splat(0.0F);
    for (u64 pair = token * choices; pair < (token + 1) * choices; ++pair) {
      const F32 values = read_values<Type>(elements_of<Type>(call.rows) + pair * width + at, count);
      sum = fused(weight_of<WeightType>(call, pair), values, sum);
    }
    write_values<Type>(elements_of<Type>(call.combined) + token * width + at, count, sum);
  });
}

template <int Type, int WeightType>
void combine_backward(const ExpertCombineCall& call, u64 token) {
  const u64 width = call.shared.width;
  const u64 choices = call.shared.choices;
  for (u64 pair = token * choices; pair < (token + 1) * choices; ++pair) {
    const F32 weight = weight_of<WeightType>(call, pair);
    F32 sum = splat(0.0F);
    each_stretch(width, [&](u64 at, u64 count) TS_INLINED {
      const F32 gradient = read_values<Type>(elements_of<Type>(call.combined) + token * width + at, count);
      sum = fused(gradient, read_values<Type>(elements_of<Type>(call.rows) + pair * width + at, count), sum);
      write_values<Type>(elements_of<Type>(call.grad_rows) + pair * width + at, count, gradient * weight);
    });
    write_values<WeightType>(elements_of<WeightType>(call.grad_weights) + pair, 1, reduce_sum<kWidth>(sum));
  }
}

}  // namespace

template <>
void cpu_kernel(const ExpertCombineCall& call, u64 begin, u64 end) {
  with_types(call.rows.type, call.weights.type, [&]<int Type, int WeightType>() {
    for (u64 token = begin; token < end; ++token) {
      if (call.grad_rows.count != 0) {
        combine_backward<Type, WeightType>(call, token);
      } else {
        combine<Type, WeightType>(call, token);
      }
    }
  });
}

}  // namespace tinsmith::TS_LANES
