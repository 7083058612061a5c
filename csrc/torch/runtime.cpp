// Private ops with which Python sets the library up, and with which tests and tools look inside it.
#include "tinsmith/runtime.h"

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/launch_counts.h"
#include "dispatch/registry.h"
#include "gpu/cuda/nvrtc.h"
#include "gpu/source.h"
#include "torch/shims.h"

namespace tinsmith::binding {
namespace {

using std::string;

gpu::Dialect dialect_named(const string& name) {
  if (name != "metal" && name != "cuda") throw std::invalid_argument("tinsmith: a dialect is metal or cuda");
  return name == "metal" ? gpu::Dialect::kMetal : gpu::Dialect::kCuda;
}

string isa_in_use() { return string(cpu_isa()); }

// Lists are names with spaces between them.
string isas() {
  string names;
  for (const std::string_view name : available_cpu_isas()) names.append(name).append(" ");
  return names;
}

string kernel_names(const string& dialect) {
  string names;
  for (const gpu::Kernel& kernel : ops::registry().kernels(dialect_named(dialect)))
    names.append(kernel.name).append(" ");
  return names;
}

string source_of(const string& name, const string& dialect) {
  return gpu::kernel_source(ops::registry().kernel(name, dialect_named(dialect)), dialect_named(dialect));
}

// Returns the size of the compiled code.
std::int64_t compile_for_cuda(const string& name, std::int64_t capability) {
  return static_cast<std::int64_t>(gpu::cuda::compile(source_of(name, "cuda"), static_cast<int>(capability)).size());
}

std::int64_t launches(const string& op, const string& runner) {
  return static_cast<std::int64_t>(launch_count(op, runner));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def("_load_emulator(str path) -> ()");
  library.def("_load_nvrtc(str path) -> ()");
  library.def("_cpu_isa() -> str");
  library.def("_cpu_isas() -> str");
  library.def("_kernel_names(str dialect) -> str");
  library.def("_kernel_source(str name, str dialect) -> str");
  library.def("_replace_source(str name, str text) -> ()");
  library.def("_compile_for_cuda(str name, int capability) -> int");
  library.def("_launches(str op, str runner) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("_load_emulator", TORCH_BOX(&load_emulator));
  library.impl("_load_nvrtc", TORCH_BOX(&gpu::cuda::load_nvrtc));
  library.impl("_cpu_isa", TORCH_BOX(&isa_in_use));
  library.impl("_cpu_isas", TORCH_BOX(&isas));
  library.impl("_kernel_names", TORCH_BOX(&kernel_names));
  library.impl("_kernel_source", TORCH_BOX(&source_of));
  library.impl("_replace_source", TORCH_BOX(&gpu::replace_source));
  library.impl("_compile_for_cuda", TORCH_BOX(&compile_for_cuda));
  library.impl("_launches", TORCH_BOX(&launches));
}

}  // namespace tinsmith::binding
