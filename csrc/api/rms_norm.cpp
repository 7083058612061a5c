#include <algorithm>
#include <limits>
#include <vector>

#include "api/spans.h"
#include "core/column_sum.h"
#include "core/rms_norm.h"
#include "cpu/run.h"
#include "tinsmith/ops.h"

namespace tinsmith {
namespace {

constexpr u64 kMostBands = 64;  // enough for each core to have one

RmsNormCall describe(const Input& x, const Input& weight, const Output& output, const RmsNormOptions& options) {
  RmsNormCall call{.input = operand_of(x), .weight = operand_of(weight), .output = operand_of(output)};
  const u64 width = call.weight.count;
  require(width > 0 && width <= std::numeric_limits<std::int32_t>::max() && call.input.count % width == 0, "rms_norm",
          "x must be whole rows as long as the weight, which is from 1 to 2^31 - 1 long");
  require(call.weight.type == call.input.type || call.weight.type == kFloat32, "rms_norm",
          "the weight needs the type of x, or float");
  require(alike(call.output, call.input), "rms_norm", "the output needs the type and size of x");
  require(options.eps >= 0, "rms_norm", "eps must not be negative");
  call.shared.rows = call.input.count / width;
  call.shared.input_stride = width;
  call.shared.gradient_stride = width;
  call.shared.width = static_cast<u32>(width);
  call.shared.eps = static_cast<float>(options.eps);
  call.shared.offset = static_cast<float>(options.offset);
  return call;
}

}  // namespace

void rms_norm(Input x, Input weight, Output y, const RmsNormOptions& options, const ParallelFor& parallel_for) {
  RmsNormCall call = describe(x, weight, y, options);
  cut_into_bands(call);
  cpu::run(call, parallel_for);
}

void rms_norm_backward(Input y_gradient, Input x, Input weight, Output x_gradient, std::span<float> weight_gradient,
                       const RmsNormOptions& options, const ParallelFor& parallel_for) {
  RmsNormCall call = describe(x, weight, x_gradient, options);
  call.gradient = operand_of(y_gradient);
  require(alike(call.gradient, call.input), "rms_norm", "the gradient of y needs the type and size of x");
  require(weight_gradient.empty() || weight_gradient.size() == call.weight.count, "rms_norm",
          "the weight's gradient must be as long as the weight, or empty");
  std::vector<float> sums(std::min(kMostBands, call.shared.rows) * weight_gradient.size());
  call.sums = operand_of(std::span(sums));
  cut_into_bands(call);
  cpu::run(call, parallel_for);
  if (sums.empty()) {
    std::ranges::fill(weight_gradient, 0.0F);
  } else {
    const ColumnSumShared shape = {.width = weight_gradient.size(), .rows = static_cast<u32>(call.bands), .scaled = 0};
    cpu::run(ColumnSumCall{.input = call.sums, .output = operand_of(weight_gradient), .shared = shape}, parallel_for);
  }
}

}  // namespace tinsmith
