#pragma once

#include "core/factors.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

// What the kernel takes, for each of the stages in turn.
struct FactorsStage {
  enum Items { kStrips, kColumns, kMatrix };

  Items items;
  const FactoredMatrix* matrix;
  FactorsShared shared;
  float* factors;
  float* partials;
};

// `capacity` is that of the call's partial sums.
void find_factors(FactorsCall call, u64 capacity, const ParallelFor& parallel_for);

}  // namespace tinsmith::cpu
