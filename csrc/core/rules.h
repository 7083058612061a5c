// The update of one block by the rule that its state's format belongs to.
#pragma once

#include "core/adam.h"
#include "core/momentum.h"

namespace tinsmith {
namespace TS_LANES {

// `index` is the tensor's index of each lane's first element. Sets `non_finite` if a gradient was.
template <int WeightType, int GradientType, class Format, class Block>
TS_FUNCTION void update_block(TS_THREAD Block& block, TS_CONSTANT UpdateShared& shared, UpdateItem item, U32 index,
                              TS_THREAD bool& non_finite) {
  F32 gradients[Block::kCount];
  const float scale = read_gradients<WeightType, GradientType>(block, shared, gradients, non_finite);
  if (Format::kMoments == 1 && (shared.flags & kFactored) != 0U) {
    TS_UNROLL
    for (int k = 0; k < Block::kCount; ++k) gradients[k] *= as_float(get(block.factors, k));
  }
  apply_rule<WeightType>(Format(), block, shared, item, gradients, scale, noise_counter(item.noise_key, index));
}

}  // namespace TS_LANES
}  // namespace tinsmith
