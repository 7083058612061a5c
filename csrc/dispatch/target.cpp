#include "dispatch/target.h"

#include <array>
#include <limits>
#include <stdexcept>
#include <string>

namespace tinsmith::ops {

void Target::require(bool holds, const char* subject, std::string_view rule) const {
  if (holds) return;
  throw std::invalid_argument(
      std::string("tinsmith ").append(op_).append(": ").append(subject).append(" ").append(rule));
}

Operand Target::locate(const Tensor& tensor, const char* name) const {
  require(tensor.on_target, name, "must be on the same device as the other tensors");
  require(tensor.handle != nullptr || tensor.numel == 0, name, "must hold data");
  Operand operand{.handle = tensor.handle, .address = tensor.address, .count = static_cast<u64>(tensor.numel)};
  if (!tensor.contiguous) operand.layout = make_layout(tensor.sizes, tensor.strides);
  return operand;
}

Operand Target::operand(const Tensor& tensor, const char* name) const {
  Operand operand = locate(tensor, name);
  require(tensor.dtype <= Dtype::kFloat16, name, "must be float32, bfloat16 or float16");
  operand.type = static_cast<int>(tensor.dtype);
  return operand;
}

Operand Target::contiguous(const Tensor& tensor, const char* name) const {
  const Operand result = operand(tensor, name);
  require(!result.strided(), name, "must be contiguous");
  return result;
}

Operand Target::rows_like(const Tensor& tensor, const Tensor& model, const char* name) const {
  const Operand result = operand(tensor, name);
  require(tensor.numel == model.numel && tensor.row_width() == model.row_width() && tensor.dtype == model.dtype, name,
          "must have the size and dtype of the other tensors");
  require(result.count == 0 || tensor.row_width() == 1 || tensor.strides.back() == 1, name,
          "must have a contiguous last axis");
  return result;
}

Operand Target::contiguous_like(const Tensor& tensor, const Tensor& model, const char* name) const {
  const Operand result = rows_like(tensor, model, name);
  require(!result.strided(), name, "must be contiguous");
  return result;
}

void* Target::buffer(const Tensor& tensor, u64 bytes, const char* name) const {
  const Operand result = locate(tensor, name);
  require(result.count * tensor.element_size == bytes, name, "has the wrong size");
  require(result.wide(), name, "must be contiguous and aligned to 16 bytes");
  return result.handle;
}

void* Target::array(const Tensor& tensor, Dtype dtype, u64 count, const char* name) const {
  void* const handle = elements(tensor, dtype, count, name);
  require(locate(tensor, name).wide(), name, "must be contiguous and aligned to 16 bytes");
  return handle;
}

void* Target::elements(const Tensor& tensor, Dtype dtype, u64 count, const char* name) const {
  static constexpr std::array kRules = {"must be float32", "must be bfloat16", "must be float16", "must be int64",
                                        "must be int32",   "must be uint8",    "must be boolean"};
  require(tensor.dtype == dtype, name, kRules.at(static_cast<std::size_t>(dtype)));
  const Operand result = locate(tensor, name);
  require(result.count == count, name, "has the wrong size");
  require(!result.strided(), name, "must be contiguous");
  return result.handle;
}

u32 Target::axis_size(const Tensor& tensor, std::int64_t axis) const {
  require(tensor.size(axis) <= std::numeric_limits<std::int32_t>::max(), "an axis", "must be shorter than 2^31");
  return static_cast<u32>(tensor.size(axis));
}

u64 Target::row_stride(const Tensor& tensor) const {
  if (tensor.dim() == 2) return tensor.step(0);
  require(tensor.contiguous, "a tensor that is no matrix", "must be contiguous");
  return tensor.row_width();
}

}  // namespace tinsmith::ops
