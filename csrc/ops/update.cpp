// An optimizer's step: its GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/update.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "core/factors.h"
#include "cpu/update.h"
#include "dispatch/registry.h"
#include "gpu/kernels/update_shape.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel update_kernel(int weight_type, int gradient_type, int bits, int moments, bool int8) {
  const std::string op = update_op(moments);
  const std::string width = std::to_string(bits);
  const std::string state = width + ", " + std::to_string(moments);
  const std::string format = "StateFormat<" + state + ">";
  return {
      .op = op,
      .name = op + "_" + (int8 ? "int8" : type_name(weight_type)) + "_" + type_name(gradient_type) + "_" + width,
      .file = "gpu/kernels/update.h",
      .body = "update<" + std::to_string(weight_type) + ", " + std::to_string(gradient_type) + ", " + state +
              (int8 ? ", true>" : ", false>"),
      .slots = {writes(weight_type),
                reads(gradient_type),
                {format + "::First", true},
                {format + "::Second", true},
                {"u32", false},
                {"u32", true}},
      .shared = TS_STRUCT(UpdateShared),
      .item = TS_STRUCT(UpdateDispatch),
      .scratch = "UpdateScratch",
      .threads = kUpdateThreads,
      // Quantized state needs many warps to hide its arithmetic; the other variants hold too much for so few registers.
      .resident_groups = bits <= 8 && gradient_type != kFloat32 && (!int8 || bits == 0) ? 7U : 4U,
  };
}

// Layouts travel with a batch's shared scalars, so only contiguous tensors share one.
bool share_a_batch(const UpdateTensor& one, const UpdateTensor& other) {
  const auto plain = [](const UpdateTensor& tensor) {
    return !tensor.weights.strided() && !tensor.gradients.strided();
  };
  return plain(one) && plain(other) && one.weights.type == other.weights.type &&
         one.gradients.type == other.gradients.type && one.bits == other.bits &&
         (one.int8_count == 0) == (other.int8_count == 0);
}

void add_slices(Batch& batch, const UpdateCall& call, const UpdateTensor& tensor, void* non_finite, u64 slice) {
  // Every slot needs a buffer, even one that the kernel will not touch.
  void* const first = tensor.first != nullptr ? tensor.first : non_finite;
  void* const second = tensor.second != nullptr ? tensor.second : non_finite;
  void* const factors = call.factors != nullptr ? call.factors : non_finite;
  for (u64 start = 0; start < tensor.weights.count; start += slice) {
    batch.add({tensor.weights.handle, tensor.gradients.handle, first, second, factors, non_finite},
              update_dispatch(call, tensor, start),
              divide_up(std::min(slice, tensor.weights.count - start), kUpdateTile));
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
    device.launch(
        update_kernel(leader.weights.type, leader.gradients.type, leader.bits, call.moments(), leader.int8_count != 0),
        batch);
  }
}

constexpr std::int64_t kMostInt8Count = std::int64_t{1} << 37;

using Tensors = std::vector<Tensor>;
using Integers = std::vector<std::int64_t>;

// What all the ops take. A list of state is empty if the format has no such array.
struct Operands {
  const Tensors& weights;
  const Tensors& gradients;
  const Tensors& first;
  const Tensors& second;
  const Integers& steps;
  const Integers& indices;
  const Integers& offsets;
  const Integers&
      int8_counts;  // if any, the weights are whole int8 ones of these sizes, and the gradients may be parts
  std::int64_t bits;
};

Operand int8_operand(const Target& target, const Tensor& bytes, std::int64_t whole, u64 offset, u64 count) {
  target.require(bytes.dtype == Dtype::kUint8 && whole > 0 && whole < kMostInt8Count, "an int8 weight",
                 "must be uint8, and have from 1 to 2^37 - 1 elements");
  const QuantizedWeight weight = quantized_weight(kInt8Bits, 1, static_cast<u64>(whole));
  const bool ends_well =
      offset + count == weight.count() || (offset + count < weight.count() && count % kGroupWeights == 0);
  target.require(offset % kGroupWeights == 0 && ends_well, "a part of an int8 weight", "must be made of its groups");
  return {.handle = target.buffer(bytes, weight.trained_bytes(), "an int8 weight"), .count = count, .type = kFloat32};
}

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
  for (const std::size_t size : {lists.offsets.size(), lists.int8_counts.size()}) {
    target.require(size == 0 || size == count, "offsets and counts", "must be none, or one a weight");
  }
  const bool int8 = !lists.int8_counts.empty();

  std::vector<UpdateTensor> tensors;
  tensors.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::int64_t offset = lists.offsets.empty() ? 0 : lists.offsets[i];
    target.require(offset >= 0, "an offset", "must be at least 0");
    const Operand gradient = target.operand(lists.gradients[i], "a gradient");
    const Operand weight =
        int8 ? int8_operand(target, lists.weights[i], lists.int8_counts[i], static_cast<u64>(offset), gradient.count)
             : target.operand(lists.weights[i], "a weight");
    target.require(gradient.count == weight.count, "a gradient", "must have its weight's size");
    target.require(gradient.type == (int8 ? kBFloat16 : weight.type) || gradient.type == kFloat32, "a gradient",
                   "must have its weight's dtype (for int8, bfloat16), or float32");
    target.require(lists.steps[i] >= 1, "a step number", "must be at least 1");
    const StateBytes bytes = state_bytes(weight.count, bits, moments);
    const auto array = [&](const Tensors& list, u64 size) {
      return list.empty() ? nullptr : target.buffer(list[i], size, "a parameter's state");
    };
    tensors.push_back({weight, gradient, array(lists.first, bytes.first), array(lists.second, bytes.second), bits,
                       static_cast<u64>(lists.steps[i]), static_cast<u64>(lists.indices[i]), static_cast<u64>(offset),
                       int8 ? static_cast<u64>(lists.int8_counts[i]) : 0});
  }
  return tensors;
}

void run(const Target& target, const UpdateCall& call, const Tensor& non_finite, std::int64_t slice) {
  void* const flag = target.buffer(non_finite, sizeof(u32), "the non-finite flag");
  if (target.gpu() != nullptr) {
    launch_update(*target.gpu(), call, flag, slice > 0 ? static_cast<u64>(slice) : kSliceElements);
  } else if (cpu::update(call, target.threads())) {
    *static_cast<u32*>(flag) = 1;
  }
}

void adam(const Target& target, const Tensors& weights, const Tensors& gradients, const Tensors& first,
          const Tensors& second, const Tensor& non_finite, const Integers& steps, const Integers& indices,
          std::int64_t bits, double lr, double beta1, double beta2, double eps, double weight_decay, bool decoupled,
          double gradient_scale, std::int64_t seed, std::int64_t slice, const Integers& offsets,
          const Integers& int8_counts) {
  const AdamOptions options{lr, beta1, beta2, eps, weight_decay, decoupled, static_cast<u64>(seed)};
  check_options(options);
  const Operands lists{weights, gradients, first, second, steps, indices, offsets, int8_counts, bits};
  run(target, {options, gradient_scale, describe(target, lists, 2)}, non_finite, slice);
}

void momentum(const Target& target, const Tensors& weights, const Tensors& gradients, const Tensors& first,
              const Tensors& second, const Tensor& non_finite, const Integers& steps, const Integers& indices,
              std::int64_t bits, double lr, double decay, double gain, double carry, double blend, double dampening,
              double weight_decay, bool only_sign, double gradient_scale, std::int64_t seed, std::int64_t slice,
              const Integers& offsets, const Integers& int8_counts) {
  const MomentumOptions options{
      lr, decay, gain, carry, blend, dampening, weight_decay, only_sign, static_cast<u64>(seed)};
  const Operands lists{weights, gradients, first, second, steps, indices, offsets, int8_counts, bits};
  run(target, {options, gradient_scale, describe(target, lists, 1)}, non_finite, slice);
}

// `factors` and `places` are as find_factors had them, and `columns` are those of each whole parameter.
void adafactor(const Target& target, const Tensors& weights, const Tensors& gradients, const Tensors& first,
               const Tensors& second, const Tensor& non_finite, const Integers& steps, const Integers& indices,
               std::int64_t bits, const Tensor& factors, const Integers& places, const Integers& columns, double lr,
               double momentum, double weight_decay, double gradient_scale, std::int64_t seed, std::int64_t slice,
               const Integers& offsets, const Integers& int8_counts) {
  const AdafactorOptions options{
      .lr = lr, .momentum = momentum, .weight_decay = weight_decay, .seed = static_cast<u64>(seed)};
  const Operands lists{weights, gradients, first, second, steps, indices, offsets, int8_counts, bits};
  const auto size = static_cast<u64>(factors.numel);
  UpdateCall call{checked(options), gradient_scale, describe(target, lists, 1),
                  target.array(factors, Dtype::kFloat32, size, "the factors")};
  target.require(places.size() == weights.size() && columns.size() == weights.size(), "every list",
                 "must be as long as that of the weights");
  for (std::size_t i = 0; i < weights.size(); ++i) {
    UpdateTensor& tensor = call.tensors[i];
    if (tensor.weights.count == 0) continue;
    tensor.columns = static_cast<u64>(columns[i]);
    tensor.factors_at = static_cast<u64>(places[i]);
    const bool is_sound = columns[i] > 0 && tensor.columns < size && tensor.factors_at < size && size >> 31 == 0;
    target.require(is_sound && tensor.factors_at % kRowRun == 0 &&
                       factor_count(divide_up(tensor.offset + tensor.weights.count, tensor.columns), tensor.columns) <=
                           size - tensor.factors_at,
                   "a weight", "must have its factors among those given");
  }
  run(target, call, non_finite, slice);
}

}  // namespace

void register_update(Registry& registry) {
  registry.add_op<adam>(
      "adam(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, Tensor(d!) non_finite, "
      "int[] steps, int[] indices, int bits, float lr, float beta1, float beta2, float eps, float weight_decay, "
      "bool decoupled, float gradient_scale, int seed, bool emulate, int slice=0, int[] offsets=[], "
      "int[] int8_counts=[]) -> ()");
  registry.add_op<momentum>(
      "momentum(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, "
      "Tensor(d!) non_finite, int[] steps, int[] indices, int bits, float lr, float decay, float gain, float carry, "
      "float blend, float dampening, float weight_decay, bool only_sign, float gradient_scale, int seed, bool emulate, "
      "int slice=0, int[] offsets=[], int[] int8_counts=[]) -> ()");
  registry.add_op<adafactor>(
      "adafactor(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first, Tensor(c!)[] second, "
      "Tensor(d!) non_finite, int[] steps, int[] indices, int bits, Tensor factors, int[] places, int[] columns, "
      "float lr, float momentum, float weight_decay, float gradient_scale, int seed, bool emulate, int slice=0, "
      "int[] offsets=[], int[] int8_counts=[]) -> ()");
  const auto add_kernels = [&](int type, int gradient_type, bool int8) {
    for (const int bits : {0, 4, 8, 16, 32}) {
      if (bits != 0) registry.add_kernel(update_kernel(type, gradient_type, bits, 2, int8));
      registry.add_kernel(update_kernel(type, gradient_type, bits, 1, int8));
    }
  };
  for (const auto& [type, gradient_type] : kTypePairs) add_kernels(type, gradient_type, false);
  for (const int gradient_type : {kBFloat16, kFloat32}) add_kernels(kFloat32, gradient_type, true);
}

}  // namespace tinsmith::ops
