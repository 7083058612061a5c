#include "gpu/cuda/nvrtc.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

#include "gpu/cuda/disk_cache.h"
#include "gpu/shared_library.h"

namespace tinsmith::gpu::cuda {
namespace {

// The few calls of nvrtc.h that are needed, declared here so that building takes no CUDA toolkit. Zero is success.
struct Nvrtc {
  using Program = void*;
  struct Output {
    int (*size)(Program, std::size_t*);
    int (*text)(Program, char*);
  };

  explicit Nvrtc(const SharedLibrary& library) {
    library.bind(version, "nvrtcVersion");
    library.bind(count_capabilities, "nvrtcGetNumSupportedArchs");
    library.bind(list_capabilities, "nvrtcGetSupportedArchs");
    library.bind(create, "nvrtcCreateProgram");
    library.bind(compile, "nvrtcCompileProgram");
    library.bind(destroy, "nvrtcDestroyProgram");
    library.bind(log.size, "nvrtcGetProgramLogSize");
    library.bind(log.text, "nvrtcGetProgramLog");
    library.bind(machine_code.size, "nvrtcGetCUBINSize");
    library.bind(machine_code.text, "nvrtcGetCUBIN");
    library.bind(ptx.size, "nvrtcGetPTXSize");
    library.bind(ptx.text, "nvrtcGetPTX");
  }

  int (*version)(int*, int*) = nullptr;
  int (*count_capabilities)(int*) = nullptr;
  int (*list_capabilities)(int*) = nullptr;
  int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*) = nullptr;
  int (*compile)(Program, int, const char* const*) = nullptr;
  int (*destroy)(Program*) = nullptr;
  Output log{};
  Output machine_code{};
  Output ptx{};
};

const Nvrtc& loaded(const std::string& path = {}) {
  static std::mutex mutex;
  static std::optional<Nvrtc> nvrtc;
  const std::scoped_lock lock(mutex);
  if (nvrtc) return *nvrtc;
  if (path.empty()) throw std::runtime_error("tinsmith: NVRTC has not been loaded");
  return nvrtc.emplace(SharedLibrary(path));
}

void check(int status, const char* action) {
  if (status != 0) throw std::runtime_error("tinsmith: NVRTC error " + std::to_string(status) + " in " + action);
}

std::string read(const Nvrtc::Output& output, Nvrtc::Program program) {
  std::size_t size = 0;
  check(output.size(program, &size), "sizing its output");
  std::string text(size, '\0');
  check(output.text(program, text.data()), "reading its output");
  return text;
}

int nearest_capability(const Nvrtc& nvrtc, int wanted) {
  int count = 0;
  check(nvrtc.count_capabilities(&count), "counting its targets");
  std::vector<int> known(static_cast<std::size_t>(count));
  check(nvrtc.list_capabilities(known.data()), "listing its targets");
  std::erase_if(known, [wanted](int capability) { return capability > wanted; });
  if (known.empty()) {
    throw std::runtime_error("tinsmith: this NVRTC no longer compiles for compute capability " +
                             std::to_string(wanted));
  }
  return std::ranges::max(known);
}

}  // namespace

void load_nvrtc(const std::string& path) { loaded(path); }

std::string compile(const std::string& source, int capability) {
  const Nvrtc& nvrtc = loaded();
  const int nearest = nearest_capability(nvrtc, capability);
  std::string target = (nearest == capability ? "-arch=sm_" : "-arch=compute_") + std::to_string(nearest);
  if (nearest == capability && capability == kHopper) target += "a";
  // Subnormals flush as on Metal. Kernels fuse their multiply-adds by name, so that two paths through one agree
  // exactly.
  const std::vector<const char*> options = {target.c_str(), "-std=c++17", "-ftz=true", "-fmad=false"};

  int major = 0;
  int minor = 0;
  check(nvrtc.version(&major, &minor), "giving its version");
  std::string key = "NVRTC " + std::to_string(major) + "." + std::to_string(minor);
  for (const char* option : options) key.append(" ").append(option);
  key.append("\n").append(source);
  if (std::optional<std::string> cached = read_cached(key)) return *std::move(cached);

  Nvrtc::Program program = nullptr;
  check(nvrtc.create(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr), "creating a program");
  const std::unique_ptr<Nvrtc::Program, int (*)(Nvrtc::Program*)> owner(&program, nvrtc.destroy);
  if (nvrtc.compile(program, static_cast<int>(options.size()), options.data()) != 0) {
    const std::string log = read(nvrtc.log, program);
    throw std::runtime_error("tinsmith: NVRTC could not compile a kernel:\n" + log.substr(0, log.find('\0')));
  }
  std::string image = read(nearest == capability ? nvrtc.machine_code : nvrtc.ptx, program);
  write_cached(key, image);
  return image;
}

}  // namespace tinsmith::gpu::cuda
