// Attention for one query of each head, over the keys that a mask shows, with no statistics for a backward pass.
//
// A decoding step on a short cache is bound by latency, and not by memory. So this has no tiles and no second launch.
// Scores are in powers of two, and hidden ones are marked as in core/attention.h.
#pragma once

#include "core/attention.h"

namespace tinsmith {

TS_CONSTEXPR u32 kOneQueryMostWidth = 256;

// The keys and values are contiguous, [batch, key heads, keys, width]; so are the mask, [batch, keys], and the output.
struct OneQueryShared {
  u64 query_batch;  // strides, in elements
  u64 query_head;
  u32 heads;
  u32 group_heads;  // that share a key head
  u32 keys;
  u32 width;
  u32 value_width;
  u32 has_sinks;
  float scale;  // of a product, into a score; or with a cap, into the argument of the tanh
  float cap;    // in powers of two; 0 for none
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/exponential.h"

namespace tinsmith {
namespace TS_LANES {

TS_FUNCTION F32 one_query_score(F32 product, TS_CONSTANT OneQueryShared& shared) {
  return shared.cap > 0.0F ? hyperbolic_tangent(product * shared.scale) * shared.cap : product * shared.scale;
}

// A sink as a score. Unlike `maximum`, this keeps a NaN.
TS_FUNCTION float one_query_sink(float sink) { return sink < kLeastBias ? kHiddenScore : sink * kLog2OfE; }

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

struct OneQueryCall {
  Operand query{};
  Operand key{};
  Operand value{};
  Operand output{};
  void* mask = nullptr;   // a byte for each key
  void* sinks = nullptr;  // a float for each head; the keys again if there are none, since Metal wants every slot bound
  u64 batch = 0;
  OneQueryShared shared{};

  // An item is one head of one row.
  [[nodiscard]] Work work() const {
    return {"one_query_attention", batch * shared.heads, u64{shared.keys} * (shared.width + shared.value_width)};
  }
};

}  // namespace tinsmith
#endif  // TS_HOST
