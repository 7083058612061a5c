// Where one call of an op runs, and the checks that keep its kernel inside its tensors.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/operand.h"
#include "cpu/run.h"
#include "dispatch/tensor.h"
#include "gpu/device.h"
#include "tinsmith/runtime.h"

namespace tinsmith::ops {

using namespace gpu;  // what launch plans are written in

// Each check throws std::invalid_argument, naming the op and the tensor. All that take a name also refuse a tensor on
// another device, or one without data.
class Target {
 public:
  // `gpu` is null for the CPU.
  Target(std::string_view op, Device* gpu, const ParallelFor& threads) : op_(op), gpu_(gpu), threads_(threads) {}

  [[nodiscard]] Device* gpu() const { return gpu_; }
  [[nodiscard]] const ParallelFor& threads() const { return threads_; }

  // Hands the call to its launch plan on a GPU, or else to its CPU kernel.
  template <class Call>
  void run(const Call& call, void (*launch)(Device&, const Call&)) const {
    if (gpu_ != nullptr) {
      launch(*gpu_, call);
    } else {
      cpu::run(call, threads_);
    }
  }

  void require(bool holds, const char* subject, std::string_view rule) const;

  // A tensor of any dtype and layout; the operand's type says nothing.
  [[nodiscard]] Operand locate(const Tensor& tensor, const char* name) const;

  // A floating-point tensor: of any layout, or contiguous.
  [[nodiscard]] Operand operand(const Tensor& tensor, const char* name) const;
  [[nodiscard]] Operand contiguous(const Tensor& tensor, const char* name) const;

  // A floating-point tensor with the model's dtype and as many rows, each as long. Each row is contiguous, or all are.
  [[nodiscard]] Operand rows_like(const Tensor& tensor, const Tensor& model, const char* name) const;
  [[nodiscard]] Operand contiguous_like(const Tensor& tensor, const Tensor& model, const char* name) const;

  // The handle of a tensor that is contiguous and aligned for wide access: of so many bytes, or of so many elements.
  [[nodiscard]] void* buffer(const Tensor& tensor, u64 bytes, const char* name) const;
  [[nodiscard]] void* array(const Tensor& tensor, Dtype dtype, u64 count, const char* name) const;

  // The same, for a kernel that moves one element at a time, and so needs no alignment.
  [[nodiscard]] void* elements(const Tensor& tensor, Dtype dtype, u64 count, const char* name) const;

  // Kernels count within one axis in 32 bits.
  [[nodiscard]] u32 axis_size(const Tensor& tensor, std::int64_t axis) const;

  // From row to row of a matrix, or of any contiguous tensor.
  [[nodiscard]] u64 row_stride(const Tensor& tensor) const;

 private:
  std::string_view op_;
  Device* gpu_;
  const ParallelFor& threads_;
};

}  // namespace tinsmith::ops
