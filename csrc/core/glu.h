// A gated linear unit: activation(gate) up, and its gradients.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR u32 kGluRuns = 2;  // that a GPU thread does

// The activation is x sigmoid(x (linear + cubic x^2)). That is SiLU, and since (1 + tanh y) / 2 = sigmoid 2y it is
// also GELU in its tanh form.
struct GluShared {
  u64 width;
  u64 gate_stride;  // from row to row; the outputs are contiguous
  u64 up_stride;
  u64 gradient_stride;
  float linear;
  float cubic;
};

// A rectangle, since one row may be longer than a dispatch.
struct GluItem {
  RowSlice rows;
  u64 first_column;
  u32 columns;
  u32 runs;  // in each of its rows
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/exponential.h"

namespace tinsmith {
namespace TS_LANES {

// The sigmoid is exactly 0 or 1 long before this, and an infinite square would make SiLU's zero coefficient NaN.
TS_FUNCTION F32 bounded_square(F32 gate) { return minimum(gate * gate, splat(1e8F)); }

TS_FUNCTION F32 gated(F32 gate, F32 up, F32 linear, F32 cubic) {
  return gate * sigmoid(gate * fused(cubic, bounded_square(gate), linear)).value * up;
}

struct GluGradients {
  F32 gate;
  F32 up;
};

TS_FUNCTION GluGradients glu_gradients(F32 gradient, F32 gate, F32 up, F32 linear, F32 cubic) {
  const F32 square = bounded_square(gate);
  const Sigmoid opening = sigmoid(gate * fused(cubic, square, linear));
  const F32 slope = fused(gate * opening.slope, fused(3.0F * cubic, square, linear), opening.value);
  const GluGradients gradients = {gradient * up * slope, gradient * (gate * opening.value)};
  return gradients;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// All tensors have one type and shape. A call with a gradient is a backward pass.
struct GluCall {
  Operand gate{};
  Operand up{};
  Operand gradient{};
  Operand output{};  // the product, or the gate's gradient
  Operand up_gradient{};
  u64 rows = 0;
  GluShared shared{};

  // An item is an element.
  [[nodiscard]] Work work() const { return {gradient.count != 0 ? "glu_backward" : "glu", rows * shared.width, 1}; }
};

inline void set_activation(GluShared& shared, bool gelu) {
  constexpr double kGeluSlope = 1.5957691216057308;  // 2 sqrt(2 / pi)
  shared.linear = gelu ? static_cast<float>(kGeluSlope) : 1.0F;
  shared.cubic = gelu ? static_cast<float>(0.044715 * kGeluSlope) : 0.0F;
}

}  // namespace tinsmith
#endif  // TS_HOST
