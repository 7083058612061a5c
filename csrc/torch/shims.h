// The calls of torch's C shim that only some builds of torch have.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdint>
#include <string>

namespace tinsmith::binding {

struct MetalShim {
  decltype(&aoti_torch_mps_create_shader_library) create_library;
  decltype(&aoti_torch_mps_get_kernel_function) get_function;
  decltype(&aoti_torch_mps_run_command_block) run_command_block;
  decltype(&aoti_torch_mps_start_encoding) start_encoding;
  decltype(&aoti_torch_mps_set_arg_tensor) set_tensor;
  AOTITorchError (*set_bytes)(AOTIMetalKernelFunctionHandle, unsigned slot, const void* bytes, std::uint64_t size);
  decltype(&aoti_torch_mps_dispatch_single_with_group_size) dispatch;
  const char* (*last_error)();  // of the calling thread
};

// On macOS torch's own, bound at link time so that a cross build checks every name. Elsewhere the emulator's, once it
// is loaded; until then this throws.
const MetalShim& metal_shim();

void load_emulator(const std::string& path);

// The stream that torch is queueing this card's work on.
void* current_cuda_stream(int ordinal);

// A device's own matmuls, which write into their first argument. They are called past the dispatcher.
struct Products {
  AOTITorchError (*mm)(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle);
  AOTITorchError (*bmm)(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle);
  AOTITorchError (*addmm)(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, double, double);
};

const Products& products_on(std::int32_t device_type);

}  // namespace tinsmith::binding
