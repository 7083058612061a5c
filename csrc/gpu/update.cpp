#include "gpu/update.h"

#include <algorithm>
#include <string>

#include "gpu/kernels/update_shape.h"

namespace tinsmith::gpu {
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
      .slots = {{stored_type(weight_type), true},
                {stored_type(gradient_type), false},
                {format + "::First", true},
                {format + "::Second", true},
                {"u32", true}},
      .shared = {"UpdateShared", sizeof(UpdateShared)},
      .item = {"UpdateItem", sizeof(UpdateItem)},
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

}  // namespace

void update(Device& device, const UpdateCall& call, void* non_finite, u64 slice) {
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

std::vector<Kernel> update_kernels() {
  std::vector<Kernel> kernels;
  for (const int type : {kFloat32, kBFloat16, kFloat16}) {
    for (const int bits : {4, 8, 16, 32}) {
      for (const int moments : {2, 1}) {
        kernels.push_back(update_kernel(type, type, bits, moments));
        if (type != kFloat32) kernels.push_back(update_kernel(type, kFloat32, bits, moments));
      }
    }
  }
  return kernels;
}

}  // namespace tinsmith::gpu
