#include "cpu/adam.h"

#include <cstdint>
#include <vector>

#include "gpu/adam.h"
#include "torch/target.h"

namespace tinsmith::binding {
namespace {

using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;

void adam(const Tensors& weights, const Tensors& gradients, const Tensors& first, const Tensors& second,
          const Tensor& non_finite, const Integers& steps, const Integers& indices, std::int64_t bits, double lr,
          double beta1, double beta2, double eps, double weight_decay, bool decoupled, double gradient_scale,
          std::int64_t seed, bool emulate, std::int64_t slice, const Integers& offsets) {
  const Target target("adam", non_finite, emulate);
  for (const std::size_t size : {gradients.size(), first.size(), second.size(), steps.size(), indices.size()}) {
    target.require(size == weights.size(), "every list", "must be as long as that of the weights");
  }
  target.require(offsets.empty() || offsets.size() == weights.size(), "offsets", "must be none, or one a weight");
  target.require(bits == 4 || bits == 8 || bits == 16 || bits == 32, "bits", "must be 4, 8, 16 or 32");
  const int width = static_cast<int>(bits);
  AdamCall call{.options = {lr, beta1, beta2, eps, weight_decay, decoupled, static_cast<u64>(seed)},
                .gradient_scale = gradient_scale,
                .tensors = {}};
  check_options(call.options);

  call.tensors.reserve(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Operand weight = target.operand(weights[i], "a weight");
    const Operand gradient = target.operand(gradients[i], "a gradient");
    target.require(gradient.count == weight.count, "a gradient", "must have its weight's size");
    target.require(gradient.type == weight.type || gradient.type == kFloat32, "a gradient",
                   "must have its weight's dtype, or float32");
    target.require(steps[i] >= 1, "a step number", "must be at least 1");
    const StateBytes bytes = state_bytes(weight.count, width);
    call.tensors.push_back({weight, gradient, target.buffer(first[i], bytes.first, "a parameter's state"),
                            target.buffer(second[i], bytes.second, "a parameter's state"), width,
                            static_cast<u64>(steps[i]), static_cast<u64>(indices[i]),
                            offsets.empty() ? 0 : static_cast<u64>(offsets[i])});
  }

  void* const flag = target.buffer(non_finite, sizeof(u32), "the non-finite flag");
  if (target.gpu() != nullptr) {
    gpu::adam(*target.gpu(), call, flag, slice > 0 ? static_cast<u64>(slice) : gpu::kSliceElements);
  } else if (cpu::adam(call, torch_threads)) {
    *static_cast<u32*>(flag) = 1;
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def(
      "adam(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, Tensor(d!) non_finite, "
      "int[] steps, int[] indices, int bits, float lr, float beta1, float beta2, float eps, float weight_decay, "
      "bool decoupled, float gradient_scale, int seed, bool emulate, int slice=0, int[] offsets=[]) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) { library.impl("adam", TORCH_BOX(&adam)); }

}  // namespace tinsmith::binding
