// The gated linear unit between an expert's two matmuls, whose gate and up are one tensor, as its gradient is:
//
//   activation(min(gate, limit)) (clamp(up, -limit, limit) + offset)
#pragma once

#include "core/glu.h"

namespace tinsmith {

struct ExpertGluShared {
  u32 width;        // of the output
  u32 interleaved;  // whether gates and ups alternate; else the gates come first
  float linear;     // both as in GluShared
  float cubic;
  float limit;
  float offset;
};

}  // namespace tinsmith

#ifdef TS_LANES
namespace tinsmith {
namespace TS_LANES {

// By comparisons, since a GPU's minimum would drop a NaN.
TS_FUNCTION F32 at_most(F32 value, float limit) { return value > limit ? splat(limit) : value; }

TS_FUNCTION F32 shifted_up(F32 up, TS_CONSTANT ExpertGluShared& shared) {
  return (up < -shared.limit ? splat(-shared.limit) : at_most(up, shared.limit)) + shared.offset;
}

TS_FUNCTION F32 clamped_glu(F32 gate, F32 up, TS_CONSTANT ExpertGluShared& shared) {
  return gated(at_most(gate, shared.limit), shifted_up(up, shared), splat(shared.linear), splat(shared.cubic));
}

TS_FUNCTION GluGradients clamped_glu_gradients(F32 gradient, F32 gate, F32 up, TS_CONSTANT ExpertGluShared& shared) {
  const GluGradients inside = glu_gradients(gradient, at_most(gate, shared.limit), shifted_up(up, shared),
                                            splat(shared.linear), splat(shared.cubic));
  const GluGradients gradients = {gate >= shared.limit ? splat(0.0F) : inside.gate,
                                  absolute(up) >= shared.limit ? splat(0.0F) : inside.up};
  return gradients;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// All tensors are contiguous, and of one type. A call with a gradient is a backward pass.
struct ExpertGluCall {
  Operand gate_up{};   // [rows, 2 width]
  Operand gradient{};  // [rows, width]
  Operand output{};    // the product, or the gradient of `gate_up`
  u64 rows = 0;
  ExpertGluShared shared{};

  // An item is a row.
  [[nodiscard]] Work work() const {
    return {gradient.count != 0 ? "expert_glu_backward" : "expert_glu", rows, shared.width};
  }
};

}  // namespace tinsmith
#endif  // TS_HOST
