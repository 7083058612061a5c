// A CUDA card, and one stream on it.
#pragma once

#include "gpu/device.h"

namespace tinsmith::gpu::cuda {

class CudaDevice final : public Device {
 public:
  // Cheap to make: contexts and compiled kernels belong to the process.
  CudaDevice(int ordinal, void* stream) : ordinal_(ordinal), stream_(stream) {}

  [[nodiscard]] Dialect dialect() const override { return Dialect::kCuda; }
  [[nodiscard]] bool multiplies_matrices() const override;
  [[nodiscard]] bool has_warpgroups() const override;

 private:
  void enqueue(const Kernel& kernel, const Batch& batch) override;

  int ordinal_;
  void* stream_;
};

}  // namespace tinsmith::gpu::cuda
