#include "cpu/update.h"

#include <cstdint>
#include <vector>

#include "gpu/update.h"
#include "torch/target.h"

namespace tinsmith::binding {
namespace {

using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;

// What both ops take. A list of state is empty if the format has no such array.
struct Operands {
  const Tensors& weights;
  const Tensors& gradients;
  const Tensors& first;
  const Tensors& second;
  const Tensor& non_finite;
  const Integers& steps;
  const Integers& indices;
  const Integers& offsets;
  std::int64_t bits;
};

std::vector<UpdateTensor> describe(const Target& target, const Operands& lists, int moments) {
  const std::size_t count = lists.weights.size();
  const int bits = static_cast<int>(lists.bits);
  target.require(bits == 4 || bits == 8 || bits == 16 || bits == 32 || (bits == 0 && moments == 1), "bits",
                 "must be 4, 8, 16 or 32");
  for (const std::size_t size : {lists.gradients.size(), lists.steps.size(), lists.indices.size()}) {
    target.require(size == count, "every list", "must be as long as that of the weights");
  }
  const StateBytes arrays = state_bytes(1, bits, moments);
  target.require(
      lists.first.size() == (arrays.first != 0 ? count : 0) && lists.second.size() == (arrays.second != 0 ? count : 0),
      "every weight", "must have the state that its width calls for");
  target.require(lists.offsets.empty() || lists.offsets.size() == count, "offsets", "must be none, or one a weight");

  std::vector<UpdateTensor> tensors;
  tensors.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const Operand weight = target.operand(lists.weights[i], "a weight");
    const Operand gradient = target.operand(lists.gradients[i], "a gradient");
    target.require(gradient.count == weight.count, "a gradient", "must have its weight's size");
    target.require(gradient.type == weight.type || gradient.type == kFloat32, "a gradient",
                   "must have its weight's dtype, or float32");
    target.require(lists.steps[i] >= 1, "a step number", "must be at least 1");
    const StateBytes bytes = state_bytes(weight.count, bits, moments);
    const auto array = [&](const Tensors& list, u64 size) {
      return list.empty() ? nullptr : target.buffer(list[i], size, "a parameter's state");
    };
    tensors.push_back({weight, gradient, array(lists.first, bytes.first), array(lists.second, bytes.second), bits,
                       static_cast<u64>(lists.steps[i]), static_cast<u64>(lists.indices[i]),
                       lists.offsets.empty() ? 0 : static_cast<u64>(lists.offsets[i])});
  }
  return tensors;
}

void run(UpdateCall call, const Operands& lists, bool emulate, std::int64_t slice) {
  const Target target(update_op(call.moments()), lists.non_finite, emulate);
  call.tensors = describe(target, lists, call.moments());
  void* const flag = target.buffer(lists.non_finite, sizeof(u32), "the non-finite flag");
  if (target.gpu() != nullptr) {
    gpu::update(*target.gpu(), call, flag, slice > 0 ? static_cast<u64>(slice) : gpu::kSliceElements);
  } else if (cpu::update(call, torch_threads)) {
    *static_cast<u32*>(flag) = 1;
  }
}

void adam(const Tensors& weights, const Tensors& gradients, const Tensors& first, const Tensors& second,
          const Tensor& non_finite, const Integers& steps, const Integers& indices, std::int64_t bits, double lr,
          double beta1, double beta2, double eps, double weight_decay, bool decoupled, double gradient_scale,
          std::int64_t seed, bool emulate, std::int64_t slice, const Integers& offsets) {
  const AdamOptions options{lr, beta1, beta2, eps, weight_decay, decoupled, static_cast<u64>(seed)};
  check_options(options);
  run({options, gradient_scale, {}}, {weights, gradients, first, second, non_finite, steps, indices, offsets, bits},
      emulate, slice);
}

void momentum(const Tensors& weights, const Tensors& gradients, const Tensors& first, const Tensors& second,
              const Tensor& non_finite, const Integers& steps, const Integers& indices, std::int64_t bits, double lr,
              double decay, double gain, double carry, double blend, double dampening, double weight_decay,
              bool only_sign, double gradient_scale, std::int64_t seed, bool emulate, std::int64_t slice,
              const Integers& offsets) {
  const MomentumOptions options{
      lr, decay, gain, carry, blend, dampening, weight_decay, only_sign, static_cast<u64>(seed)};
  run({options, gradient_scale, {}}, {weights, gradients, first, second, non_finite, steps, indices, offsets, bits},
      emulate, slice);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def(
      "adam(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, Tensor(d!) non_finite, "
      "int[] steps, int[] indices, int bits, float lr, float beta1, float beta2, float eps, float weight_decay, "
      "bool decoupled, float gradient_scale, int seed, bool emulate, int slice=0, int[] offsets=[]) -> ()");
  library.def(
      "momentum(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, "
      "Tensor(d!) non_finite, int[] steps, int[] indices, int bits, float lr, float decay, float gain, float carry, "
      "float blend, float dampening, float weight_decay, bool only_sign, float gradient_scale, int seed, bool emulate, "
      "int slice=0, int[] offsets=[]) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("adam", TORCH_BOX(&adam));
  library.impl("momentum", TORCH_BOX(&momentum));
}

}  // namespace tinsmith::binding
