#include "torch/shims.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_mps.h>

#include <mutex>
#include <optional>
#include <stdexcept>

#include "gpu/shared_library.h"

namespace tinsmith::binding {

#ifdef __APPLE__

const MetalShim& metal_shim() {
  static constexpr MetalShim shim = {
      .create_library = aoti_torch_mps_create_shader_library,
      .get_function = aoti_torch_mps_get_kernel_function,
      .run_command_block = aoti_torch_mps_run_command_block,
      .start_encoding = aoti_torch_mps_start_encoding,
      .set_tensor = aoti_torch_mps_set_arg_tensor,
      .set_bytes = torch_mps_set_arg_bytes,
      .dispatch = aoti_torch_mps_dispatch_single_with_group_size,
      .last_error = torch_exception_get_what_without_backtrace,
  };
  return shim;
}

void load_emulator(const std::string& /*path*/) {
  throw std::runtime_error("tinsmith: the emulator runs on Linux only; a Mac has Metal itself");
}

#else

namespace {

const MetalShim& emulator_shim(const std::string& path) {
  static std::mutex mutex;
  static std::optional<MetalShim> loaded;
  const std::scoped_lock lock(mutex);
  if (loaded) return *loaded;
  if (path.empty()) throw std::runtime_error("tinsmith: there is no Metal here, and the emulator has not been loaded");
  const gpu::SharedLibrary library(path);
  MetalShim shim{};
  library.bind(shim.create_library, "aoti_torch_mps_create_shader_library");
  library.bind(shim.get_function, "aoti_torch_mps_get_kernel_function");
  library.bind(shim.run_command_block, "aoti_torch_mps_run_command_block");
  library.bind(shim.start_encoding, "aoti_torch_mps_start_encoding");
  library.bind(shim.set_tensor, "aoti_torch_mps_set_arg_tensor");
  library.bind(shim.set_bytes, "torch_mps_set_arg_bytes");
  library.bind(shim.dispatch, "aoti_torch_mps_dispatch_single_with_group_size");
  library.bind(shim.last_error, "torch_exception_get_what_without_backtrace");
  return loaded.emplace(shim);
}

}  // namespace

const MetalShim& metal_shim() { return emulator_shim({}); }

void load_emulator(const std::string& path) { emulator_shim(path); }

#endif

void* current_cuda_stream(int ordinal) {
  static const auto current_stream = [] {
    AOTITorchError (*function)(std::int32_t, void**) = nullptr;
    gpu::SharedLibrary("libtorch_cuda.so").bind(function, "aoti_torch_get_current_cuda_stream");
    return function;
  }();
  void* stream = nullptr;
  if (current_stream(ordinal, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("tinsmith: torch could not name its current CUDA stream");
  }
  return stream;
}

const Products& products_on(std::int32_t device_type) {
  static constexpr Products kOnCpu = {aoti_torch_cpu_mm_out, aoti_torch_cpu_bmm_out, aoti_torch_cpu_addmm_out};
  if (device_type == aoti_torch_device_type_cpu()) return kOnCpu;
#ifdef __APPLE__
  static constexpr Products kOnMps = {aoti_torch_mps_mm_out, aoti_torch_mps_bmm_out, aoti_torch_mps_addmm_out};
  if (device_type == aoti_torch_device_type_mps()) return kOnMps;
#endif
  if (device_type != aoti_torch_device_type_cuda()) throw std::runtime_error("tinsmith: no replay on this device");
  static const Products on_cuda = [] {
    const gpu::SharedLibrary library("libtorch_cuda.so");
    Products products{};
    library.bind(products.mm, "aoti_torch_cuda_mm_out");
    library.bind(products.bmm, "aoti_torch_cuda_bmm_out");
    library.bind(products.addmm, "aoti_torch_cuda_addmm_out");
    return products;
  }();
  return on_cuda;
}

}  // namespace tinsmith::binding
