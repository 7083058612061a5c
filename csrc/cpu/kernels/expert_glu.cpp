// The experts' gated linear unit over a range of rows.
#include "cpu/kernels/rows.h"

#include "core/expert_glu.h"

namespace tinsmith::TS_LANES {
namespace {

// The gates (`half` 0) or the ups (1) of `count` outputs from column `at` on.
template <int Type>
TS_FUNCTION F32 read_half(const Stored<Type>* row, u64 half, u64 at, u64 count, const ExpertGluShared& shared) {
  if (shared.interleaved == 0) return read_values<Type>(row + half * shared.width + at, count);
  Stored<Type> staged[kWidth] = {};
  for (u64 k = 0; k < count; ++k) staged[k] = row[2 * (at + k) + half];
  return read_values<Type>(staged, kWidth);
}

template <int Type>
TS_FUNCTION void write_half(Stored<Type>* row, u64 half, u64 at, u64 count, const ExpertGluShared& shared, F32 values) {
  if (shared.interleaved == 0) return write_values<Type>(row + half * shared.width + at, count, values);
  Stored<Type> staged[kWidth];
  write_values<Type>(staged, kWidth, values);
  for (u64 k = 0; k < count; ++k) row[2 * (at + k) + half] = staged[k];
}

template <int Type>
void glu_row(const ExpertGluCall& call, u64 row) {
  const ExpertGluShared shared = call.shared;  // a copy, which the stores cannot alias
  const u64 first = row * shared.width;
  const Stored<Type>* const gate_up = elements_of<Type>(call.gate_up) + 2 * first;
  Stored<Type>* const outputs = elements_of<Type>(call.output);
  each_stretch(shared.width, [&](u64 at, u64 count) TS_INLINED {
    const F32 gate = read_half<Type>(gate_up, 0, at, count, shared);
    const F32 up = read_half<Type>(gate_up, 1, at, count, shared);
    if (call.gradient.count == 0) return write_values<Type>(outputs + first + at, count, clamped_glu(gate, up, shared));
    const F32 gradient = read_values<Type>(elements_of<Type>(call.gradient) + first + at, count);
    const GluGradients gradients = clamped_glu_gradients(gradient, gate, up, shared);
    write_half<Type>(outputs + 2 * first, 0, at, count, shared, gradients.gate);
    write_half<Type>(outputs + 2 * first, 1, at, count, shared, gradients.up);
  });
}

}  // namespace

template <>
void cpu_kernel(const ExpertGluCall& call, u64 begin, u64 end) {
  with_type(call.gate_up.type, [&]<int Type>() {
    for (u64 row = begin; row < end; ++row) glu_row<Type>(call, row);
  });
}

}  // namespace tinsmith::TS_LANES
