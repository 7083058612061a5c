// A gated root-mean-square normalisation: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/gated_rms_norm.h"

#include <optional>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

constexpr u32 kSummedRows = 16;  // of a band, if the weight's gradient is wanted

Kernel gated_norm_kernel(int type, int weight_type) {
  Kernel kernel = typed_kernel("gated_rms_norm", "gated_rms_norm", {type, weight_type}, kRowThreads);
  kernel.slots = {reads(type),  reads(type),  reads(weight_type), reads(type),
                  writes(type), writes(type), writes(kFloat32)};
  kernel.shared = TS_STRUCT(GatedNormShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.resident_groups = 5;
  return kernel;
}

void launch_gated_norm(Device& device, const GatedNormCall& call) {
  launch_stretches(
      device, gated_norm_kernel(call.x.type, call.weight.type), call.shared, call.work(),
      {call.x.handle, call.gate, call.weight.handle, call.grad_output, call.output, call.grad_gate, call.sums});
}

// With `grad_output`, this is the backward pass, and `output` is the gradient of x.
void gated_rms_norm(const Target& target, const Tensor& x, const Tensor& gate, const Tensor& weight,
                    const std::optional<Tensor>& grad_output, const Tensor& output,
                    const std::optional<Tensor>& grad_gate, const std::optional<Tensor>& sums, double eps, bool silu) {
  target.require(weight.dim() == 1 && weight.row_width() == x.row_width(), "the weight",
                 "must be as long as the rows of x");
  target.require(grad_output.has_value() == grad_gate.has_value() && (grad_output || !sums), "the gradients",
                 "must come together");
  GatedNormCall call{.x = target.contiguous(x, "x"),
                     .weight = target.contiguous(weight, "the weight"),
                     .gate = target.contiguous_like(gate, x, "the gate").handle,
                     .grad_output = target.contiguous_like(grad_output.value_or(output), x, "the gradient").handle,
                     .output = target.contiguous_like(output, x, "the output").handle,
                     .grad_gate = target.contiguous_like(grad_gate.value_or(output), x, "the gate's gradient").handle};
  target.require(call.weight.type == call.x.type || call.weight.type == kFloat32, "the weight",
                 "must have the dtype of x, or float32");
  RmsNormShared& norm = call.shared.norm;
  norm.rows = x.row_count();
  norm.width = target.axis_size(weight, 0);
  norm.band_rows = sums ? kSummedRows : 1;
  norm.eps = static_cast<float>(eps);
  norm.sums_wanted = sums ? 1 : 0;
  call.shared.silu = silu ? 1 : 0;
  call.shared.backward = grad_output ? 1 : 0;
  call.sums = sums ? target.elements(*sums, Dtype::kFloat32, call.work().items * norm.width, "the sums") : call.output;
  target.run(call, launch_gated_norm);
}

}  // namespace

void register_gated_rms_norm(Registry& registry) {
  registry.add_op<gated_rms_norm>(
      "gated_rms_norm_kernel(Tensor x, Tensor gate, Tensor weight, Tensor? grad_output, Tensor(a!) output, "
      "Tensor(b!)? grad_gate, Tensor(c!)? sums, float eps, bool silu, bool emulate) -> ()");
  for (const auto& [type, weight_type] : kTypePairs) registry.add_kernel(gated_norm_kernel(type, weight_type));
}

}  // namespace tinsmith::ops
