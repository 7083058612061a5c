#include "gpu/cross_entropy.h"

#include <optional>

#include "cpu/rows.h"
#include "torch/rows.h"

namespace tinsmith::binding {
namespace {

void cross_entropy(const Tensor& products, const std::optional<Tensor>& bias, const Tensor& targets,
                   const Tensor& grad_losses, const Tensor& losses, std::int64_t ignore_index, double softcap,
                   double logit_scale, bool backward, bool emulate) {
  const Target target("cross_entropy", products, emulate);
  target.require(products.dim() == 2 && products.size(1) > 0, "the logits",
                 "must be a matrix with at least one column");
  target.require(targets.scalar_type() == ScalarType::Long, "the targets", "must be int64");
  target.require(grad_losses.scalar_type() == ScalarType::Float && losses.scalar_type() == ScalarType::Float,
                 "the losses and their gradient", "must be float32");
  const auto rows = static_cast<u64>(products.size(0));
  CrossEntropyCall call{.products = contiguous_like(target, products, products, "the logits"),
                        .targets = target.buffer(targets, rows * sizeof(u64), "the targets"),
                        .grad_losses = target.buffer(grad_losses, rows * sizeof(float), "the gradient of the losses"),
                        .losses = target.buffer(losses, rows * sizeof(float), "the losses"),
                        .rows = rows};
  call.shared.ignored = static_cast<u64>(ignore_index);
  call.shared.vocab_size = axis_size(target, products, 1);
  call.shared.backward = backward ? 1 : 0;
  set_logit_options(call.shared, logit_scale, softcap);
  if (bias) {
    call.bias = contiguous_like(target, *bias, *bias, "the bias");
    target.require(call.bias.type == kFloat32 && call.bias.count == call.shared.vocab_size, "the bias",
                   "must be one float32 for each token of the vocabulary");
    call.shared.biased = 1;
  }
  if (target.gpu() != nullptr) {
    gpu::cross_entropy(*target.gpu(), call);
  } else {
    cpu::cross_entropy(call, torch_threads);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def(
      "cross_entropy_kernel(Tensor(a!) products, Tensor? bias, Tensor targets, Tensor grad_losses, Tensor(b!) losses, "
      "int "
      "ignore_index, float softcap, float logit_scale, bool backward, bool emulate) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("cross_entropy_kernel", TORCH_BOX(&cross_entropy));
}

}  // namespace tinsmith::binding
