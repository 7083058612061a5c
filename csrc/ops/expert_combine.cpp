// Combining the experts' outputs: its GPU kernels' variants, their launch plan, and the checks of a call.
#include "core/expert_combine.h"

#include <optional>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

constexpr u64 kSimdGroups = kRowThreads / 32;

Kernel combine_kernel(int type, int weight_type, bool backward) {
  Kernel kernel = typed_kernel("expert_combine", backward ? "expert_combine_backward" : "expert_combine",
                               {type, weight_type}, kRowThreads);
  kernel.slots = {reads(type), reads(weight_type), backward ? reads(type) : writes(type)};
  if (backward) kernel.slots.insert(kernel.slots.end(), {writes(type), writes(weight_type)});
  kernel.shared = TS_STRUCT(ExpertCombineShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.resident_groups = 4;
  return kernel;
}

void launch_combine(Device& device, const ExpertCombineCall& call) {
  const u64 width = call.shared.width;
  const u64 choices = call.shared.choices;
  const bool backward = call.grad_rows.count != 0;
  const bool wide = aligned(call.rows, {width}) && aligned(call.combined) && aligned(call.grad_rows);
  Batch batch(call.shared);
  // However short a row is, it takes a SIMD group a turn.
  slice_rows(call.tokens, choices * std::max<u64>(width, u64{32} * kRowRun), wide, [&](const RowSlice& tokens) {
    if (backward) {
      batch.add({call.rows.handle, call.weights.handle, call.combined.handle, call.grad_rows.handle,
                 call.grad_weights.handle},
                tokens, divide_up(tokens.count * choices, kSimdGroups));
    } else {
      batch.add({call.rows.handle, call.weights.handle, call.combined.handle}, tokens,
                divide_up(tokens.count * divide_up(width, kRowRun), kRowThreads));
    }
  });
  device.launch(combine_kernel(call.rows.type, call.weights.type, backward), batch);
}

// With `grad_output`, this is the backward pass, and `output` is the rows' gradient.
void expert_combine(const Target& target, const Tensor& rows, const std::optional<Tensor>& weights,
                    const std::optional<Tensor>& grad_output, const Tensor& output,
                    const std::optional<Tensor>& grad_weights) {
  target.require(rows.dim() == 3 && rows.numel > 0, "the rows", "must be [tokens, choices, width], and not empty");
  const Tensor& combined = grad_output ? *grad_output : output;
  ExpertCombineCall call{.rows = target.contiguous(rows, "the rows"),
                         .weights = target.contiguous(weights.value_or(rows), "the weights"),
                         .combined = target.contiguous(combined, "the output"),
                         .tokens = target.axis_size(rows, 0),
                         .shared = {target.axis_size(rows, 2), target.axis_size(rows, 1), weights ? 1U : 0U, 0}};
  target.require(!weights || call.weights.count == rows.row_count(), "the weights", "must be [tokens, choices]");
  target.require(call.weights.type == call.rows.type || call.weights.type == kFloat32, "the weights",
                 "must have the rows' dtype, or float32");
  target.require(call.combined.count == call.tokens * call.shared.width && call.combined.type == call.rows.type,
                 "the output", "must be [tokens, width], of the rows' dtype");
  if (grad_output && weights && grad_weights) {
    call.grad_rows = target.contiguous_like(output, rows, "the rows' gradient");
    call.grad_weights = target.contiguous_like(*grad_weights, *weights, "the weights' gradient");
  } else {
    target.require(!grad_output && !grad_weights, "a backward pass", "needs the weights and both outputs");
  }
  target.run(call, launch_combine);
}

}  // namespace

void register_expert_combine(Registry& registry) {
  registry.add_op<expert_combine>(
      "expert_combine_kernel(Tensor rows, Tensor? weights, Tensor? grad_output, Tensor(a!) output, "
      "Tensor(b!)? grad_weights, bool emulate) -> ()");
  for (const auto& [type, weight_type] : kTypePairs) {
    for (const bool backward : {false, true}) registry.add_kernel(combine_kernel(type, weight_type, backward));
  }
}

}  // namespace tinsmith::ops
