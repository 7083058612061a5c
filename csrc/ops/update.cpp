// An optimizer's step: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/update.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "cpu/update.h"
#include "dispatch/registry.h"
#include "gpu/kernels/update_shape.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel update_kernel(int weight_type, int gradient_type, int bits, int moments) {
  const std::string op = update_op(moments);
  const std::string width = std::to_string(bits);
  const std::string state = width + ", " + std::to_string(moments);
  const std::string format = "StateFormat<" + state + ">";
  return {
      .op = op,
      .name = op + "_" + type_name(weight_type) + "_" + type_name(gradient_type) + "_" + width,
      .file = "gpu/kernels/update.h",
      .body = "update<" + std::to_string(weight_type) + ", " + std::to_string(gradient_type) + ", " + state + ">",
      .slots = {writes(weight_type),
                reads(gradient_type),
                {format + "::First", true},
                {format + "::Second", true},
                {"u32", true}},
      .shared = TS_STRUCT(UpdateShared),
      .item = TS_STRUCT(UpdateItem),
      .scratch = "",
      .threads = kUpdateThreads,
      // Quantized state needs many warps to hide its arithmetic; the other variants hold too much for so few registers.
      .resident_groups = bits <= 8 && gradient_type != kFloat32 ? 7U : 4U,
  };
}

// Layouts travel with a batch's shared scalars, so only contiguous tensors share one.
bool share_a_batch(const UpdateTensor& one, const UpdateTensor& other) {
  const auto plain = [](const UpdateTensor& tensor) {
    return !tensor.weights.strided() && !tensor.gradients.strided();
  };
  return plain(one) && plain(other) && one.weights.type == other.weights.type &&
         one.gradients.type == other.gradients.type && one.bits == other.bits;
}

void add_slices(Batch& batch, const UpdateCall& call, const UpdateTensor& tensor, void* non_finite, u64 slice) {
  // Every slot needs a buffer, even one that the kernel will not touch.
  void* const first = tensor.first != nullptr ? tensor.first : non_finite;
  void* const second = tensor.second != nullptr ? tensor.second : non_finite;
  for (UpdateItem item = update_item(call, tensor); item.start < item.count; item.start += slice) {
    batch.add({tensor.weights.handle, tensor.gradients.handle, first, second, non_finite}, item,
              divide_up(std::min(slice, item.count - item.start), kUpdateTile));
  }
}

// Sets the 32-bit word behind the handle `non_finite` if a gradient is, and leaves it alone otherwise.
void launch_update(Device& device, const UpdateCall& call, void* non_finite, u64 slice) {
  slice = divide_up(slice, kUpdateTile) * kUpdateTile;
  for (auto next = call.tensors.begin(); next != call.tensors.end();) {
    const UpdateTensor& leader = *next;
    Batch batch(update_shared(call, leader));
    do {
      add_slices(batch, call, *next++, non_finite, slice);
    } while (next != call.tensors.end() && share_a_batch(leader, *next));
    device.launch(update_kernel(leader.weights.type, leader.gradients.type, leader.kernel_bits(), call.moments()),
                  batch);
  }
}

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

void run(const Target& target, UpdateCall call, const Operands& lists, std::int64_t slice) {
  call.tensors = describe(target, lists, call.moments());
  void* const flag = target.buffer(lists.non_finite, sizeof(u32), "the non-finite flag");
  if (target.gpu() != nullptr) {
    launch_update(*target.gpu(), call, flag, slice > 0 ? static_cast<u64>(slice) : kSliceElements);
  } else if (cpu::update(call, target.threads())) {
    *static_cast<u32*>(flag) = 1;
  }
}

void adam(const Target& target, const Tensors& weights, const Tensors& gradients, const Tensors& first,
          const Tensors& second, const Tensor& non_finite, const Integers& steps, const Integers& indices,
          std::int64_t bits, double lr, double beta1, double beta2, double eps, double weight_decay, bool decoupled,
          double gradient_scale, std::int64_t seed, std::int64_t slice, const Integers& offsets) {
  const AdamOptions options{lr, beta1, beta2, eps, weight_decay, decoupled, static_cast<u64>(seed)};
  check_options(options);
  run(target, {options, gradient_scale, {}},
      {weights, gradients, first, second, non_finite, steps, indices, offsets, bits}, slice);
}

void momentum(const Target& target, const Tensors& weights, const Tensors& gradients, const Tensors& first,
              const Tensors& second, const Tensor& non_finite, const Integers& steps, const Integers& indices,
              std::int64_t bits, double lr, double decay, double gain, double carry, double blend, double dampening,
              double weight_decay, bool only_sign, double gradient_scale, std::int64_t seed, std::int64_t slice,
              const Integers& offsets) {
  const MomentumOptions options{
      lr, decay, gain, carry, blend, dampening, weight_decay, only_sign, static_cast<u64>(seed)};
  run(target, {options, gradient_scale, {}},
      {weights, gradients, first, second, non_finite, steps, indices, offsets, bits}, slice);
}

}  // namespace

void register_update(Registry& registry) {
  registry.add_op<adam>(
      "adam(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, Tensor(d!) non_finite, "
      "int[] steps, int[] indices, int bits, float lr, float beta1, float beta2, float eps, float weight_decay, "
      "bool decoupled, float gradient_scale, int seed, bool emulate, int slice=0, int[] offsets=[]) -> ()");
  registry.add_op<momentum>(
      "momentum(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, "
      "Tensor(d!) non_finite, int[] steps, int[] indices, int bits, float lr, float decay, float gain, float carry, "
      "float blend, float dampening, float weight_decay, bool only_sign, float gradient_scale, int seed, bool emulate, "
      "int slice=0, int[] offsets=[]) -> ()");
  for (const auto& [type, gradient_type] : kTypePairs) {
    for (const int bits : {4, 8, 16, 32}) {
      for (const int moments : {2, 1}) registry.add_kernel(update_kernel(type, gradient_type, bits, moments));
    }
  }
}

}  // namespace tinsmith::ops
