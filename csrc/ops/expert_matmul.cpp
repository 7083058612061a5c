// The grouped matmuls of a mixture of experts: the checks of their calls. ops/experts/tiles.cpp has the launch plans.
#include "core/expert_matmul.h"

#include <limits>
#include <optional>

#include "dispatch/registry.h"
#include "gpu/rows.h"
#include "ops/experts/routing.h"
#include "ops/experts/tiles.h"

namespace tinsmith::ops {
namespace {

using std::int64_t;

constexpr u64 kMostRows = std::numeric_limits<std::int32_t>::max();  // of all experts together

// Of a contiguous tensor with a row for each pair, or for each token.
PairRows pair_rows(const Target& target, const Tensor& tensor, const Operand& operand, u64 pairs, const char* name) {
  const u64 rows = std::max<u64>(tensor.row_count(), 1);
  target.require(tensor.dim() > 0 && tensor.numel > 0 && pairs % rows == 0, name,
                 "must have a row for each token, or for each of its choices");
  const u32 width = target.axis_size(tensor, tensor.dim() - 1);
  return {width, static_cast<u32>(pairs / rows), aligned(operand, {width}) ? 1U : 0U, 0};
}

CallPart call_part(const Target& target, int64_t part, int64_t parts) {
  constexpr int64_t kMostParts = 1 << 20;
  target.require(part >= 0 && part < parts && parts <= kMostParts, "the part", "must be one of the parts");
  return {static_cast<u64>(part), static_cast<u64>(parts)};
}

// `weight` is [experts, output's width, input's width] if `transposed`, and else the other way round. With `bits`, it
// is the bytes of that, quantized as one matrix. A CPU does the whole call for any part.
void expert_matmul(const Target& target, const Tensor& input, const Tensor& routing, const Tensor& weight,
                   const std::optional<Tensor>& bias, const Tensor& output, int64_t experts, int64_t bits,
                   bool transposed, int64_t part, int64_t parts) {
  const Routing sorted = locate_routing(target, routing, experts, output.row_count());
  ExpertMatmulCall call{.input = target.contiguous(input, "the input"),
                        .routing = sorted.handle,
                        .output = target.contiguous(output, "the output"),
                        .transposed = transposed,
                        .part = call_part(target, part, parts)};
  target.require(output.dtype == input.dtype, "the output", "must have the input's dtype");
  ExpertMatmulShared& shared = call.shared;
  shared.routing = sorted.shape;
  shared.input = pair_rows(target, input, call.input, sorted.shape.pairs, "the input");
  shared.output = pair_rows(target, output, call.output, sorted.shape.pairs, "the output");
  const u64 rows = u64{sorted.shape.experts} * (transposed ? shared.output : shared.input).width;
  const u64 columns = (transposed ? shared.input : shared.output).width;
  target.require(rows <= kMostRows, "the experts", "must have fewer than 2^31 rows in all");
  target.require(bits == kPlainBits || bits == kNf4Bits || bits == kInt8Bits, "a code", "has 4 or 8 bits");
  call.weight = quantized_weight(static_cast<int>(bits), rows, columns);
  if (bits == kPlainBits) {
    const Operand plain = target.contiguous(weight, "the weight");
    target.require(weight.dtype == input.dtype && plain.count == rows * columns, "the weight",
                   "must have the input's dtype, and a matrix for each expert");
    call.weight.handle = plain.handle;
    shared.wide_weight = aligned(plain, {columns}) ? 1U : 0U;
  } else {
    call.weight.handle = target.array(weight, Dtype::kUint8, call.weight.bytes(), "the quantized weight");
    shared.wide_weight = columns % kMatmulSpan == 0 ? 1U : 0U;
  }
  shared.weight = call.weight.shape;
  if (bias) {
    call.bias = target.contiguous(*bias, "the bias");
    target.require(bias->dtype == input.dtype && call.bias.count == u64{sorted.shape.experts} * shared.output.width,
                   "the bias", "must have the input's dtype, and an element for each output of each expert");
    shared.biased = 1;
  }
  target.run(call, launch_expert_matmul);
}

void expert_gradient(const Target& target, const Tensor& left, const Tensor& right, const Tensor& routing,
                     const Tensor& output, int64_t part, int64_t parts) {
  target.require(output.dim() == 3 && output.row_count() <= kMostRows, "the output",
                 "must be [experts, rows, columns], with fewer than 2^31 rows in all");
  const int64_t pairs = std::max<int64_t>(routing.numel - output.size(0) - kExtraStarts, 0);
  const Routing sorted = locate_routing(target, routing, output.size(0), static_cast<u64>(pairs));
  ExpertGradientCall call{.left = target.contiguous(left, "the left operand"),
                          .right = target.contiguous(right, "the right operand"),
                          .routing = sorted.handle,
                          .output = target.contiguous(output, "the output"),
                          .part = call_part(target, part, parts)};
  target.require(left.dtype == output.dtype && right.dtype == output.dtype, "the operands", "must have one dtype");
  call.shared = {.routing = sorted.shape,
                 .left = pair_rows(target, left, call.left, sorted.shape.pairs, "the left operand"),
                 .right = pair_rows(target, right, call.right, sorted.shape.pairs, "the right operand"),
                 .wide_output = aligned(call.output, {output.row_width()}) ? 1U : 0U,
                 .padding = 0};
  target.require(output.size(1) == call.shared.left.width && output.size(2) == call.shared.right.width, "the output",
                 "must have a row for each left column, and a column for each right one");
  target.run(call, launch_expert_gradient);
}

}  // namespace

void register_expert_matmul(Registry& registry) {
  registry.add_op<expert_matmul>(
      "expert_matmul_kernel(Tensor input, Tensor routing, Tensor weight, Tensor? bias, Tensor(a!) output, int experts, "
      "int bits, bool transposed, int part, int parts, bool emulate) -> ()");
  registry.add_op<expert_gradient>(
      "expert_gradient_kernel(Tensor left, Tensor right, Tensor routing, Tensor(a!) output, int part, int parts, "
      "bool emulate) -> ()");
  add_expert_matmul_kernels(registry);
}

}  // namespace tinsmith::ops
