// y = x r gain, where r = 1 / sqrt(mean(x^2) + eps) and gain = offset + weight.
//
// With p = gain dy, dx = r (p - x r^2 mean(p x)). Both means come from one pass over the row, so the backward pass
// needs nothing of the forward pass but its inputs.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR int kNormRuns = 4;  // of a row, that a GPU thread holds

// The rows are cut into bands. The backward pass sums the weight's gradient over each band by itself, so no sum is
// shared between threads, and the result does not depend on their number.
struct RmsNormShared {
  u64 rows;
  u64 input_stride;  // from row to row; the output is contiguous
  u64 gradient_stride;
  u32 width;
  u32 band_rows;
  float eps;
  float offset;
  u32 sums_wanted;
  u32 padding;
};

// On a GPU a group does a band, and some of its threads a row. A row too wide for its registers is cut into tiles.
struct RmsNormItem {
  RowSlice bands;
  u32 row_threads;  // a power of two
  u32 tiles;
};

}  // namespace tinsmith

#ifdef TS_LANES
namespace tinsmith {
namespace TS_LANES {

struct NormSums {
  F32 squares;
  F32 products;  // of p and x
};

TS_FUNCTION NormSums with_element(NormSums sums, F32 input, F32 pulled) {
  const NormSums result = {fused(input, input, sums.squares), fused(pulled, input, sums.products)};
  return result;
}

struct NormScales {
  F32 inverse;     // r
  F32 projection;  // mean(p x r)
};

TS_FUNCTION NormScales norm_scales(NormSums sums, TS_CONSTANT RmsNormShared& shared) {
  const F32 width = splat(float(shared.width));
  const F32 inverse = quotient(splat(1.0F), square_root(quotient(sums.squares, width) + shared.eps));
  const NormScales scales = {inverse, quotient(sums.products, width) * inverse};
  return scales;
}

// `unit` is x r.
TS_FUNCTION F32 norm_gradient(F32 unit, F32 pulled, NormScales scales) {
  return fused(-unit, scales.projection, pulled) * scales.inverse;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// The weight is of the input's type, or fp32. A call with a gradient is a backward pass.
struct RmsNormCall {
  Operand input{};
  Operand weight{};
  Operand gradient{};
  Operand output{};  // the normalised rows, or the input's gradient
  Operand sums{};    // fp32 [bands, width], whose columns add up to the weight's gradient; may be absent
  u64 bands = 0;
  RmsNormShared shared{};

  // An item is a band.
  [[nodiscard]] Work work() const {
    return {gradient.count != 0 ? "rms_norm_backward" : "rms_norm", bands, u64{shared.band_rows} * shared.width};
  }
};

// There is one for each row of the sums, and the last may be empty. Without sums, each row is a band.
inline void cut_into_bands(RmsNormCall& call) {
  const bool summing = call.sums.count != 0;
  call.bands = summing ? call.sums.count / call.shared.width : call.shared.rows;
  call.shared.band_rows = summing ? static_cast<u32>(divide_up(call.shared.rows, call.bands)) : 1;
  call.shared.sums_wanted = summing ? 1 : 0;
}

}  // namespace tinsmith
#endif  // TS_HOST
