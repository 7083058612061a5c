// total += term in bf16, with a byte beside each total that keeps the next eight bits of its mantissa.
//
// The two are a 24-bit float plus half of a bf16's last place. So the top 16 bits are always the nearest bf16, which
// anything can read as it is, and a total that is exact has the residual kNoResidual.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR u32 kResidualBits = 8;
TS_CONSTEXPR u32 kNoResidual = 0x80;

struct AccumulateShared {
  u64 count;
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/formats.h"

namespace tinsmith {
namespace TS_LANES {

// Takes the bits of each, and returns the new total's above the new residual's.
TS_FUNCTION U32 accumulated(U32 total, U32 residual, U32 term) {
  const F32 before = as_float(((total << kResidualBits | residual) - kNoResidual) << kResidualBits);
  const U32 bits = as_bits(before + widen<kBFloat16>(term));
  const U32 to_even = bits + (kNoResidual - 1U) + (bits >> kResidualBits & 1U);
  // A NaN with every mantissa bit set would carry into the sign.
  const U32 rounded = (bits & kInfinityBits) == kInfinityBits ? bits & 0xffff0000U : to_even;
  return (rounded >> kResidualBits) + kNoResidual;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// All tensors are contiguous, and of one size.
struct AccumulateCall {
  Operand total{};
  void* residual = nullptr;
  Operand term{};
  AccumulateShared shared{};

  // An item is an element.
  [[nodiscard]] Work work() const { return {"accumulate", shared.count, 1}; }
};

}  // namespace tinsmith
#endif  // TS_HOST
