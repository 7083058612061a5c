#include "gpu/entry.h"

#include <bit>
#include <sstream>

namespace tinsmith::gpu {
namespace {

std::string element_of(const Kernel& kernel, std::size_t slot) {
  return "tinsmith::lanes::Element" + std::to_string(slot) + (kernel.slots[slot].written ? "" : " const");
}

// Names the description's types from inside the kernels' namespace, and checks the host's idea of their sizes.
std::string preamble(const Kernel& kernel) {
  std::ostringstream text;
  text << "\nnamespace tinsmith {\nnamespace lanes {\n";
  for (std::size_t slot = 0; slot < kernel.slots.size(); ++slot) {
    text << "using Element" << slot << " = " << kernel.slots[slot].element << ";\n";
  }
  if (!kernel.scratch.empty()) text << "using Scratch = " << kernel.scratch << ";\n";
  for (const Struct* scalars : {&kernel.shared, &kernel.item}) {
    text << "static_assert(sizeof(" << scalars->name << ") == " << scalars->bytes << ", \"the host disagrees\");\n";
  }
  text << "}\n}\n\n";
  return text.str();
}

std::string call(const Kernel& kernel, const char* owner, const char* shared) {
  std::ostringstream text;
  text << "  tinsmith::lanes::" << kernel.body << "(";
  for (std::size_t slot = 0; slot < kernel.slots.size(); ++slot) text << owner << "buffer" << slot << ", ";
  text << shared << ", " << owner << "item, " << (kernel.scratch.empty() ? "" : "scratch, ");
  text << "group, thread_index);\n}\n";
  return text.str();
}

}  // namespace

std::string metal_entry(const Kernel& kernel) {
  const std::size_t slots = kernel.slots.size();
  std::ostringstream text;
  text << preamble(kernel) << "kernel void " << kernel.name << "(\n";
  for (std::size_t slot = 0; slot < slots; ++slot) {
    text << "    device " << element_of(kernel, slot) << "* buffer" << slot << " [[buffer(" << slot << ")]],\n";
  }
  text << "    constant tinsmith::" << kernel.shared.name << "& shared [[buffer(" << slots << ")]],\n"
       << "    constant tinsmith::" << kernel.item.name << "& item [[buffer(" << slots + 1 << ")]],\n"
       << "    uint group [[threadgroup_position_in_grid]],\n"
       << "    uint thread_index [[thread_position_in_threadgroup]]) {\n";
  if (!kernel.scratch.empty()) text << "  threadgroup tinsmith::lanes::Scratch scratch;\n";
  return text.str() + call(kernel, "", "shared");
}

CudaTable cuda_table(const Kernel& kernel) {
  const std::size_t dispatch_bytes = kernel.slots.size() * sizeof(void*) + kernel.item.bytes;
  const std::size_t capacity =
      std::bit_floor((kCudaArgumentBytes - kernel.shared.bytes) / (dispatch_bytes + sizeof(u32)));
  return {capacity, dispatch_bytes, kernel.shared.bytes + capacity * dispatch_bytes};
}

std::string cuda_entry(const Kernel& kernel) {
  const CudaTable table = cuda_table(kernel);
  std::ostringstream text;
  text << preamble(kernel) << "struct Dispatch {\n";
  for (std::size_t slot = 0; slot < kernel.slots.size(); ++slot) {
    text << "  " << element_of(kernel, slot) << "* buffer" << slot << ";\n";
  }
  text << "  tinsmith::" << kernel.item.name << " item;\n};\n\n"
       << "struct Table {\n  tinsmith::" << kernel.shared.name << " shared;\n"
       << "  Dispatch dispatches[" << table.capacity << "];\n  unsigned ends[" << table.capacity << "];\n};\n\n"
       << "extern \"C\" __global__ void __launch_bounds__(" << kernel.threads << ", " << kernel.resident_groups << ") "
       << kernel.name << "(const __grid_constant__ Table table) {\n"
       << "  unsigned found = 0;\n"
       << "  for (unsigned span = " << table.capacity / 2 << "; span > 0; span /= 2) {\n"
       << "    if (blockIdx.x >= table.ends[found + span - 1]) found += span;\n  }\n"
       << "  const Dispatch& dispatch = table.dispatches[found];\n"
       << "  const unsigned group = blockIdx.x - (found == 0 ? 0 : table.ends[found - 1]);\n"
       << "  const unsigned thread_index = threadIdx.x;\n";
  if (kernel.scratch_bytes != 0) {
    text << "  static_assert(sizeof(tinsmith::lanes::Scratch) == " << kernel.scratch_bytes
         << ", \"the host disagrees\");\n"
         << "  extern __shared__ __align__(1024) uint4 granted[];\n"
         << "  auto& scratch = *reinterpret_cast<tinsmith::lanes::Scratch*>(granted);\n";
  } else if (!kernel.scratch.empty()) {
    text << "  __shared__ tinsmith::lanes::Scratch scratch;\n";
  }
  return text.str() + call(kernel, "dispatch.", "table.shared");
}

}  // namespace tinsmith::gpu
