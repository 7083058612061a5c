// The end of a query's softmax, where its sink joins in.
#pragma once

#include "gpu/kernels/attention_tiles.h"

namespace tinsmith {
namespace TS_LANES {

// In powers of two. Unlike `maximum`, this keeps a NaN.
TS_FUNCTION float sink_score(const TS_DEVICE float* sinks, int head) {
  return sinks[head] < kLeastBias ? kHiddenScore : sinks[head] * kLog2OfE;
}

struct Ending {
  float peak;  // these two are the statistics
  float log_total;
  float factor;  // turns the weighted values into the output
};

// `peak` and `total` are over the keys.
TS_FUNCTION Ending end_softmax(float peak, float total, const TS_DEVICE float* sinks, int head,
                               TS_CONSTANT AttentionShared& shared) {
  const Ending no_keys = {0.0F, kNoKeys, 0.0F};
  const bool empty = as_bits(total) == 0U;
  float fade = 1.0F;
  if (shared.has_sinks != 0) {
    const float sink = sink_score(sinks, head);
    const float both = maximum(peak, sink);
    fade = power_of_two(peak - both);
    total = fused(total, fade, power_of_two(sink - both));
    peak = both;
  }
  if (empty) return no_keys;
  const Ending ending = {peak, logarithm(total) * kLog2OfE, fade / total};
  return ending;
}

}  // namespace TS_LANES
}  // namespace tinsmith
