// A cross-entropy: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/cross_entropy.h"

#include <optional>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel cross_entropy_kernel(int type) {
  Kernel kernel = typed_kernel("cross_entropy", "cross_entropy", {type}, kRowThreads);
  kernel.slots = {writes(type), reads(kFloat32), {"u64", false}, {"float", false}, {"float", true}};
  kernel.shared = TS_STRUCT(CrossEntropyShared);
  kernel.item = TS_STRUCT(RowSlice);
  kernel.scratch = "CrossEntropyScratch";
  kernel.resident_groups = type == kFloat32 ? 6 : 8;
  return kernel;
}

void launch_cross_entropy(Device& device, const CrossEntropyCall& call) {
  const u64 vocab_size = call.shared.vocab_size;
  // Metal wants every slot bound, though this one is then never touched.
  void* const bias = call.shared.biased != 0 ? call.bias.handle : call.grad_losses;
  Batch batch(call.shared);
  const bool wide = aligned(call.logits, {vocab_size}) && aligned(call.bias);
  slice_rows(call.rows, std::max<u64>(vocab_size, kRowThreads), wide, [&](const RowSlice& rows) {
    batch.add({call.logits.handle, bias, call.targets, call.grad_losses, call.losses}, rows, rows.count);
  });
  device.launch(cross_entropy_kernel(call.logits.type), batch);
}

void cross_entropy(const Target& target, const Tensor& logits, const std::optional<Tensor>& bias, const Tensor& targets,
                   const Tensor& grad_losses, const Tensor& losses, std::int64_t ignore_index, double softcap,
                   double logit_scale, bool backward) {
  target.require(logits.dim() == 2 && logits.size(1) > 0, "the logits", "must be a matrix with at least one column");
  const auto rows = static_cast<u64>(logits.size(0));
  CrossEntropyCall call{.logits = target.contiguous_like(logits, logits, "the logits"),
                        .targets = target.array(targets, Dtype::kInt64, rows, "the targets"),
                        .grad_losses = target.array(grad_losses, Dtype::kFloat32, rows, "the gradient of the losses"),
                        .losses = target.array(losses, Dtype::kFloat32, rows, "the losses"),
                        .rows = rows};
  call.shared.ignored = static_cast<u64>(ignore_index);
  call.shared.vocab_size = target.axis_size(logits, 1);
  call.shared.backward = backward ? 1 : 0;
  set_logit_options(call.shared, logit_scale, softcap);
  if (bias) {
    call.bias = target.contiguous_like(*bias, *bias, "the bias");
    target.require(call.bias.type == kFloat32 && call.bias.count == call.shared.vocab_size, "the bias",
                   "must be one float32 for each token of the vocabulary");
    call.shared.biased = 1;
  }
  target.run(call, launch_cross_entropy);
}

}  // namespace

void register_cross_entropy(Registry& registry) {
  registry.add_op<cross_entropy>(
      "cross_entropy_kernel(Tensor(a!) logits, Tensor? bias, Tensor targets, Tensor grad_losses, Tensor(b!) losses, "
      "int ignore_index, float softcap, float logit_scale, bool backward, bool emulate) -> ()");
  for (const int type : kTypes) registry.add_kernel(cross_entropy_kernel(type));
}

}  // namespace tinsmith::ops
