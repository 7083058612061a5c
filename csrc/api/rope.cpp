#include <algorithm>
#include <limits>

#include "api/spans.h"
#include "core/rope.h"
#include "cpu/run.h"
#include "tinsmith/ops.h"

namespace tinsmith {
namespace {

RopeCall describe(const Input& input, std::span<const float> cos, std::span<const float> sin, const Output& output,
                  const RopeOptions& options, float direction) {
  const auto [heads, length, width, pairs, interleaved, heads_first] = options;
  RopeCall call{
      .input = operand_of(input), .cos = operand_of(cos), .sin = operand_of(sin), .output = operand_of(output)};
  require(heads > 0 && length > 0 && pairs > 0 && pairs <= width / 2, "rope",
          "heads, length and pairs must be positive, and pairs at most half the width");
  require(std::max({heads, length, width}) <= std::numeric_limits<std::int32_t>::max(), "rope",
          "each axis must be shorter than 2^31");
  require(alike(call.output, call.input), "rope", "the output needs the input's type and size");
  const u64 sequence = heads * length * width;
  call.batch = call.input.count / heads / length / width;
  require(call.batch * sequence == call.input.count, "rope",
          "the input must be whole sequences of heads x length x width");
  const u64 angles = length * pairs;
  require(cos.size() == sin.size() && (cos.size() == angles || cos.size() == call.batch * angles), "rope",
          "cos and sin each need length x pairs values, once or for each sequence");
  const RopeStrides strides = {sequence, heads_first ? length * width : width, heads_first ? width : heads * width};
  call.shared = {.input = strides,
                 .output = strides,
                 .table = {cos.size() == angles ? 0 : angles, 0, pairs},
                 .heads = static_cast<u32>(heads),
                 .length = static_cast<u32>(length),
                 .width = static_cast<u32>(width),
                 .pairs = static_cast<u32>(pairs),
                 .interleaved = interleaved ? 1U : 0U,
                 .direction = direction};
  return call;
}

}  // namespace

void rope(Input x, std::span<const float> cos, std::span<const float> sin, Output y, const RopeOptions& options,
          const ParallelFor& parallel_for) {
  cpu::run(describe(x, cos, sin, y, options, 1), parallel_for);
}

void rope_backward(Input y_gradient, std::span<const float> cos, std::span<const float> sin, Output x_gradient,
                   const RopeOptions& options, const ParallelFor& parallel_for) {
  cpu::run(describe(y_gradient, cos, sin, x_gradient, options, -1), parallel_for);
}

}  // namespace tinsmith
