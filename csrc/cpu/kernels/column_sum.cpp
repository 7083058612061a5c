// The scaled sums of a range of columns.
#include "cpu/kernels/rows.h"

#include "core/column_sum.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const ColumnSumCall& call, u64 begin, u64 end) {
  const ColumnSumShared shared = call.shared;  // a copy, which the stores cannot alias
  const u32* const inputs = elements_of<kFloat32>(call.input) + begin;
  const float factor = shared.scaled != 0 ? read<float>(call.factor.handle) : 1.0F;
  with_type(call.output.type, [&]<int Type>() {
    auto* const outputs = elements_of<Type>(call.output) + begin;
    each_stretch(end - begin, [&](u64 at, u64 count) TS_INLINED {
      F32 sum = {};
      for (u64 row = 0; row < shared.rows; ++row) sum += read_values<kFloat32>(inputs + row * shared.width + at, count);
      write_values<Type>(outputs + at, count, sum * factor);
    });
  });
}

}  // namespace tinsmith::TS_LANES
