// A causal convolution: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/causal_conv.h"

#include <optional>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

constexpr u32 kMostStateLength = 64;

Kernel causal_conv_kernel(int type, int weight_type) {
  Kernel kernel = typed_kernel("causal_conv", "causal_conv", {type, weight_type}, kRowThreads);
  kernel.slots = {reads(type), reads(weight_type), reads(weight_type), {"int", false},
                  reads(type), writes(type),       writes(type),       writes(kFloat32)};
  kernel.shared = TS_STRUCT(CausalConvShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.resident_groups = 2;
  return kernel;
}

void launch_causal_conv(Device& device, const CausalConvCall& call) {
  launch_stretches(device, causal_conv_kernel(call.x.type, call.weight.type), call.shared, call.work(),
                   {call.x.handle, call.weight.handle, call.bias, call.segments, call.grad_output, call.output,
                    call.state, call.sums});
}

// With `grad_output`, this is the backward pass, and `output` is the gradient of x.
void causal_conv(const Target& target, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                 const std::optional<Tensor>& segments, const std::optional<Tensor>& grad_output, const Tensor& output,
                 const std::optional<Tensor>& state, const std::optional<Tensor>& sums, bool silu) {
  target.require(x.dim() == 3 && weight.dim() == 2 && weight.size(0) == x.size(2), "the weight",
                 "must be [channels, taps], for an x of [rows, length, channels]");
  target.require(weight.size(1) >= 1 && weight.size(1) <= kConvTaps, "the weight", "must have 1 to 4 taps");
  CausalConvCall call{.x = target.rows_like(x, x, "x"), .weight = target.contiguous(weight, "the weight")};
  target.require(call.weight.type == call.x.type || call.weight.type == kFloat32, "the weight",
                 "must have the dtype of x, or float32");
  call.rows = target.axis_size(x, 0);
  CausalConvShared& shared = call.shared;
  shared = {.batch_stride = x.step(0),
            .token_stride = x.step(1),
            .length = target.axis_size(x, 1),
            .channels = target.axis_size(x, 2),
            .taps = target.axis_size(weight, 1),
            .bands = static_cast<u32>(divide_up(target.axis_size(x, 1), kConvBand)),
            .state_length = state ? target.axis_size(*state, 2) : 0U,
            .has_bias = bias ? 1U : 0U,
            .has_segments = segments ? 1U : 0U,
            .silu = silu ? 1U : 0U,
            .backward = grad_output ? 1U : 0U,
            .sums_wanted = sums ? 1U : 0U};
  target.require(!state || (!grad_output && !segments && shared.state_length <= kMostStateLength), "a state",
                 "must be short, and comes with neither a gradient nor segments");

  const u64 all_channels = call.rows * shared.channels;
  call.output = target.contiguous_like(output, x, "the output").handle;
  call.grad_output = target.contiguous_like(grad_output.value_or(output), x, "the gradient").handle;
  call.bias = bias ? target.elements(*bias, weight.dtype, shared.channels, "the bias") : call.weight.handle;
  call.segments = segments ? target.elements(*segments, Dtype::kInt32, x.row_count(), "the segments") : call.output;
  call.state = state ? target.elements(*state, x.dtype, all_channels * shared.state_length, "the state") : call.output;
  call.sums = sums
                  ? target.elements(*sums, Dtype::kFloat32, all_channels * shared.bands * (shared.taps + 1), "the sums")
                  : call.output;
  target.run(call, launch_causal_conv);
}

}  // namespace

void register_causal_conv(Registry& registry) {
  registry.add_op<causal_conv>(
      "causal_conv_kernel(Tensor x, Tensor weight, Tensor? bias, Tensor? segments, Tensor? grad_output, "
      "Tensor(a!) output, Tensor(b!)? state, Tensor(c!)? sums, bool silu, bool emulate) -> ()");
  for (const auto& [type, weight_type] : kTypePairs) registry.add_kernel(causal_conv_kernel(type, weight_type));
}

}  // namespace tinsmith::ops
