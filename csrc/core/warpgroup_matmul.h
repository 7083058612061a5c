// A matmul with an NF4 weight that is never dequantized in device memory, for the warpgroups of
// gpu/kernels/warpgroup_dialect.h:
//
//   output = input weight + bias + scale hidden factor
//
// With a routing, it is the grouped matmul of core/expert_matmul.h. Without, there is one expert and each token is a
// pair. `hidden` and `factor` are a LoRA adapter's, if there is one, and the factor lies as the weight does.
#pragma once

#include "core/expert_sort.h"
#include "core/quantize.h"

namespace tinsmith {

TS_CONSTEXPR u32 kStepDepth = kWeightBlock;  // of a step, and the most that a rank may be

// Both widths are multiples of a block, and all rows are aligned for wide access.
struct WarpgroupMatmulShared {
  QuantizedLayout weight;
  RoutingShape routing;
  u32 depth;
  u32 width;
  u32 sharing;  // the pairs that have one row of the input
  u32 routed;
  u32 biased;
  u32 rank;
  float scale;
  u32 splits;  // of the inner axis, whose groups then write fp32 sums for a second kernel to add
};

}  // namespace tinsmith
