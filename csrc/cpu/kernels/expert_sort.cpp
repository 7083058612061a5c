// A counting sort of the pairs by expert.
#include "cpu/kernels/rows.h"

#include "core/expert_sort.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const ExpertSortCall& call, u64 /*begin*/, u64 /*end*/) {
  const RoutingShape shape = call.shape;
  const auto* const indices = static_cast<const u64*>(call.indices);
  auto* const starts = static_cast<u32*>(call.routing);
  u32* const order = starts + shape.experts + kExtraStarts;
  std::memset(starts, 0, (u64{shape.experts} + kExtraStarts) * sizeof *starts);
  for (u32 pair = 0; pair < shape.pairs; ++pair) ++starts[expert_named(indices[pair], shape)];
  for (u32 expert = 0; expert <= shape.experts; ++expert) starts[expert + 1] += starts[expert];
  // Each entry is now its expert's end, and moves back to the start.
  for (u32 pair = shape.pairs; pair-- > 0;) order[--starts[expert_named(indices[pair], shape)]] = pair;
}

}  // namespace tinsmith::TS_LANES
