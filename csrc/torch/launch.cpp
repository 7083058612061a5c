#include "torch/launch.h"

#include <algorithm>
#include <array>

#include "gpu/cuda/device.h"
#include "torch/metal_device.h"
#include "torch/shims.h"

namespace tinsmith::binding {

void describe_dtype(ops::Tensor& view, std::int32_t dtype) {
  struct Known {
    std::int32_t code;
    ops::Dtype dtype;
  };
  static const std::array<Known, 7> known = {{{aoti_torch_dtype_bfloat16(), ops::Dtype::kBFloat16},
                                              {aoti_torch_dtype_float32(), ops::Dtype::kFloat32},
                                              {aoti_torch_dtype_float16(), ops::Dtype::kFloat16},
                                              {aoti_torch_dtype_uint8(), ops::Dtype::kUint8},
                                              {aoti_torch_dtype_int32(), ops::Dtype::kInt32},
                                              {aoti_torch_dtype_int64(), ops::Dtype::kInt64},
                                              {aoti_torch_dtype_bool(), ops::Dtype::kBool}}};
  const auto found = std::ranges::find(known, dtype, &Known::code);
  view.dtype = found != known.end() ? found->dtype : ops::Dtype::kOther;
  view.element_size = aoti_torch_dtype_element_size(dtype);
}

bool is_metal(const Kind& kind, bool emulate) { return emulate || kind.device_type == aoti_torch_device_type_mps(); }

ops::Result launch(const ops::Op& op, std::span<const ops::Argument> arguments, const Kind& kind, bool emulate) {
  const ParallelFor threads = torch_threads;
  const ops::Target cpu(op.name, nullptr, threads);
  const bool is_cpu = kind.device_type == aoti_torch_device_type_cpu();
  cpu.require(!emulate || is_cpu, "the emulator", "takes CPU tensors only");
  if (is_metal(kind, emulate)) {
    MetalDevice gpu;
    return op.call({op.name, &gpu, threads}, arguments);
  }
  if (kind.device_type == aoti_torch_device_type_cuda()) {
    gpu::cuda::CudaDevice gpu(kind.device_index, current_cuda_stream(kind.device_index));
    return op.call({op.name, &gpu, threads}, arguments);
  }
  cpu.require(is_cpu, "the device", "must be MPS, CUDA or the CPU");
  return op.call(cpu, arguments);
}

}  // namespace tinsmith::binding
