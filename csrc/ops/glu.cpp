// A gated linear unit: its GPU kernels' variants, their launch plan, and the checks of a call.
#include "core/glu.h"

#include <optional>
#include <vector>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel glu_kernel(int type, bool backward) {
  Kernel kernel = typed_kernel("glu", backward ? "glu_backward" : "glu", {type}, kRowThreads);
  const Slot read = reads(type);
  kernel.slots =
      backward ? std::vector{read, read, read, writes(type), writes(type)} : std::vector{read, read, writes(type)};
  kernel.shared = TS_STRUCT(GluShared);
  kernel.item = TS_STRUCT(GluItem);
  kernel.resident_groups = type == kFloat32 ? 2 : backward ? 3 : 5;
  return kernel;
}

void launch_glu(Device& device, const GluCall& call) {
  const GluShared& shared = call.shared;
  const bool backward = call.gradient.count != 0;
  const auto rows_aligned = [&](const Operand& tensor, u64 stride) {
    return aligned(tensor, {call.rows > 1 ? stride : 0});
  };
  const bool wide = rows_aligned(call.gate, shared.gate_stride) && rows_aligned(call.up, shared.up_stride) &&
                    rows_aligned(call.gradient, shared.gradient_stride) && rows_aligned(call.output, shared.width) &&
                    rows_aligned(call.up_gradient, shared.width);
  Batch batch(shared);
  for (u64 column = 0; column < shared.width; column += kSliceElements) {
    const u64 columns = std::min(kSliceElements, shared.width - column);
    const u64 runs = divide_up(columns, kRowRun);
    slice_rows(call.rows, runs * kRowRun, wide, [&](const RowSlice& rows) {
      const GluItem item{rows, column, static_cast<u32>(columns), static_cast<u32>(runs)};
      const u64 groups = divide_up(rows.count * runs, u64{kGluRuns} * kRowThreads);
      if (backward) {
        batch.add({call.gate.handle, call.up.handle, call.gradient.handle, call.output.handle, call.up_gradient.handle},
                  item, groups);
      } else {
        batch.add({call.gate.handle, call.up.handle, call.output.handle}, item, groups);
      }
    });
  }
  device.launch(glu_kernel(call.gate.type, backward), batch);
}

// With a gradient, this is the backward pass, and `output` is the gate's gradient.
void glu(const Target& target, const Tensor& gate, const Tensor& up, const std::optional<Tensor>& gradient,
         const Tensor& output, const std::optional<Tensor>& up_gradient, bool gelu) {
  target.require(gradient.has_value() == up_gradient.has_value(), "a backward pass", "needs both outputs");
  GluCall call{.gate = target.rows_like(gate, gate, "the gate"),
               .up = target.rows_like(up, gate, "up"),
               .output = target.contiguous_like(output, gate, "the output"),
               .rows = gate.row_count()};
  call.shared.width = gate.row_width();
  call.shared.gate_stride = target.row_stride(gate);
  call.shared.up_stride = target.row_stride(up);
  set_activation(call.shared, gelu);
  if (gradient && up_gradient) {
    call.gradient = target.rows_like(*gradient, gate, "the gradient");
    call.up_gradient = target.contiguous_like(*up_gradient, gate, "the second output");
    call.shared.gradient_stride = target.row_stride(*gradient);
  }
  if (!call.gate.strided() && !call.up.strided() && !call.gradient.strided()) {
    // As one long row, any width gets whole vectors.
    call.shared.width *= call.rows;
    call.rows = 1;
  }
  target.run(call, launch_glu);
}

}  // namespace

void register_glu(Registry& registry) {
  registry.add_op<glu>(
      "glu_kernel(Tensor gate, Tensor up, Tensor? gradient, Tensor(a!) output, Tensor(b!)? up_gradient, bool gelu, "
      "bool emulate) -> ()");
  for (const int type : kTypes) {
    for (const bool backward : {false, true}) registry.add_kernel(glu_kernel(type, backward));
  }
}

}  // namespace tinsmith::ops
