// A tensor as an op's checks see it, whichever framework it belongs to.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "core/operand.h"

namespace tinsmith::ops {

// The floating-point ones have the values of core/types.h.
enum class Dtype {
  kFloat32 = tinsmith::kFloat32,
  kBFloat16 = tinsmith::kBFloat16,
  kFloat16 = tinsmith::kFloat16,
  kInt64,
  kInt32,
  kUint8,
  kBool,
  kOther,
};

// It owns nothing, and lasts for one call. Its memory is reached only through the checks of a Target.
struct Tensor {
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;
  std::int64_t numel = 0;
  Dtype dtype = Dtype::kOther;
  u64 element_size = 0;
  bool contiguous = true;
  bool on_target = true;   // whether it is on the device of the call
  void* handle = nullptr;  // both as in Operand
  u64 address = 0;

  [[nodiscard]] std::int64_t dim() const { return std::ssize(sizes); }
  [[nodiscard]] std::int64_t size(std::int64_t axis) const { return sizes[checked(axis)]; }
  [[nodiscard]] std::int64_t stride(std::int64_t axis) const { return strides[checked(axis)]; }

  // The stride, but 0 along an axis of one element, whose stride means nothing.
  [[nodiscard]] u64 step(std::int64_t axis) const { return size(axis) > 1 ? static_cast<u64>(stride(axis)) : 0; }

  // A row runs along the last axis.
  [[nodiscard]] u64 row_width() const { return sizes.empty() ? 1 : static_cast<u64>(sizes.back()); }
  [[nodiscard]] u64 row_count() const { return static_cast<u64>(numel) / std::max<u64>(1, row_width()); }

 private:
  [[nodiscard]] std::size_t checked(std::int64_t axis) const {
    if (axis < 0 || axis >= dim()) throw std::invalid_argument("tinsmith: a tensor has too few axes");
    return static_cast<std::size_t>(axis);
  }
};

}  // namespace tinsmith::ops
