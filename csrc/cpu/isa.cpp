// Picks the instruction set at run time.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernel.h"
#include "tinsmith/runtime.h"

namespace tinsmith {
namespace {

struct NamedIsa {
  std::string_view name;
  cpu::Isa isa;
};

std::vector<NamedIsa> detect() {
  std::vector<NamedIsa> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", cpu::Isa::kAvx512});
    }
    found.push_back({"avx2", cpu::Isa::kAvx2});
  }
#elif defined(__aarch64__)
  found.push_back({"neon", cpu::Isa::kNeon});
#endif
  found.push_back({"generic", cpu::Isa::kGeneric});
  return found;
}

const std::vector<NamedIsa>& available() {
  static const std::vector<NamedIsa> isas = detect();
  return isas;
}

// The variable is read at every call, so that one process can compare instruction sets.
const NamedIsa& chosen() {
  const char* const forced = std::getenv("TINSMITH_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): only read
  if (forced == nullptr || *forced == '\0') return available().front();
  std::string names;
  for (const NamedIsa& isa : available()) {
    if (isa.name == forced) return isa;
    names += (names.empty() ? "" : ", ") + std::string(isa.name);
  }
  throw std::invalid_argument("TINSMITH_CPU_ISA is '" + std::string(forced) + "', but this processor runs only " +
                              names + ". Name one of those, or unset it.");
}

}  // namespace

std::string_view cpu_isa() { return chosen().name; }

std::vector<std::string_view> available_cpu_isas() {
  std::vector<std::string_view> names;
  for (const NamedIsa& isa : available()) names.push_back(isa.name);
  return names;
}

cpu::Isa cpu::chosen_isa() { return chosen().isa; }

}  // namespace tinsmith
