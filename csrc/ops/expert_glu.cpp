// The experts' gated linear unit: its GPU kernels' variants, their launch plan, and the checks of a call.
#include "core/expert_glu.h"

#include <limits>
#include <optional>
#include <vector>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel glu_kernel(int type, bool backward) {
  Kernel kernel = typed_kernel("expert_glu", backward ? "expert_glu_backward" : "expert_glu", {type}, kRowThreads);
  kernel.slots =
      backward ? std::vector{reads(type), reads(type), writes(type)} : std::vector{reads(type), writes(type)};
  kernel.shared = TS_STRUCT(ExpertGluShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.resident_groups = 4;
  return kernel;
}

void launch_glu(Device& device, const ExpertGluCall& call) {
  const bool backward = call.gradient.count != 0;
  const bool wide = aligned(call.gate_up, {call.shared.width}) && aligned(call.gradient) && aligned(call.output);
  const u64 runs = divide_up(call.shared.width, kRowRun);
  Batch batch(call.shared);
  slice_rows(call.rows, 2 * runs * kRowRun, wide, [&](const RowSlice& rows) {
    const u64 groups = divide_up(rows.count * runs, kRowThreads);
    if (backward) {
      batch.add({call.gate_up.handle, call.gradient.handle, call.output.handle}, rows, groups);
    } else {
      batch.add({call.gate_up.handle, call.output.handle}, rows, groups);
    }
  });
  device.launch(glu_kernel(call.gate_up.type, backward), batch);
}

// With a gradient, this is the backward pass, and `output` is the gradient of `gate_up`.
void expert_glu(const Target& target, const Tensor& gate_up, const std::optional<Tensor>& gradient,
                const Tensor& output, bool interleaved, double linear, double cubic, double limit, double offset) {
  const u32 both = target.axis_size(gate_up, gate_up.dim() - 1);
  target.require(both % 2 == 0, "the input", "must have as many ups as gates");
  const double finite_limit = std::min<double>(limit, std::numeric_limits<float>::max());  // fast math has no infinity
  ExpertGluCall call{.gate_up = target.contiguous(gate_up, "the input"),
                     .output = target.contiguous(output, "the output"),
                     .rows = gate_up.row_count(),
                     .shared = {both / 2, interleaved ? 1U : 0U, static_cast<float>(linear), static_cast<float>(cubic),
                                static_cast<float>(finite_limit), static_cast<float>(offset)}};
  if (gradient) {
    call.gradient = target.contiguous(*gradient, "the gradient");
    call.output = target.contiguous_like(output, gate_up, "the output");
  }
  const Operand& product = gradient ? call.gradient : call.output;
  target.require(2 * product.count == call.gate_up.count && product.type == call.gate_up.type, "the product",
                 "must have the input's dtype, and half its size");
  target.run(call, launch_glu);
}

}  // namespace

void register_expert_glu(Registry& registry) {
  registry.add_op<expert_glu>(
      "expert_glu_kernel(Tensor gate_up, Tensor? gradient, Tensor(a!) output, bool interleaved, float linear, "
      "float cubic, float limit, float offset, bool emulate) -> ()");
  for (const int type : kTypes) {
    for (const bool backward : {false, true}) registry.add_kernel(glu_kernel(type, backward));
  }
}

}  // namespace tinsmith::ops
