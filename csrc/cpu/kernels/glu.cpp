// A gated linear unit over a range of elements in row-major order.
#include "cpu/kernels/rows.h"

#include "core/glu.h"

namespace tinsmith::TS_LANES {
namespace {

template <int Type>
void glu_stretch(const GluCall& call, u64 row, u64 column, u64 width) {
  const GluShared& shared = call.shared;
  const auto* const gates = elements_of<Type>(call.gate) + row * shared.gate_stride + column;
  const auto* const ups = elements_of<Type>(call.up) + row * shared.up_stride + column;
  auto* const outputs = elements_of<Type>(call.output) + row * shared.width + column;
  const F32 linear = splat(shared.linear);
  const F32 cubic = splat(shared.cubic);
  if (call.gradient.count == 0) {
    each_stretch(width, [&](u64 at, u64 count) TS_INLINED {
      const F32 product =
          gated(read_values<Type>(gates + at, count), read_values<Type>(ups + at, count), linear, cubic);
      write_values<Type>(outputs + at, count, product);
    });
    return;
  }
  const auto* const grad_output = elements_of<Type>(call.gradient) + row * shared.gradient_stride + column;
  auto* const up_outputs = elements_of<Type>(call.up_gradient) + row * shared.width + column;
  each_stretch(width, [&](u64 at, u64 count) TS_INLINED {
    const GluGradients gradients =
        glu_gradients(read_values<Type>(grad_output + at, count), read_values<Type>(gates + at, count),
                      read_values<Type>(ups + at, count), linear, cubic);
    write_values<Type>(outputs + at, count, gradients.gate);
    write_values<Type>(up_outputs + at, count, gradients.up);
  });
}

}  // namespace

template <>
void cpu_kernel(const GluCall& call, u64 begin, u64 end) {
  const u64 width = call.shared.width;
  while (begin < end) {
    const u64 column = begin % width;
    const u64 count = width - column < end - begin ? width - column : end - begin;
    with_type(call.gate.type, [&]<int Type>() { glu_stretch<Type>(call, begin / width, column, count); });
    begin += count;
  }
}

}  // namespace tinsmith::TS_LANES
