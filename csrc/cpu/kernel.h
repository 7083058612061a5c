// Finds a call's kernel for the instruction set in use.
//
// cpu/kernels/OP.cpp specialises `cpu_kernel` for its call, and is compiled into each instruction set's namespace. The
// linker joins the two sides, so there is no table of kernels, and a missing one is an error of the build.
#pragma once

#include "core/dialect.h"

namespace tinsmith {

// Each does the call's items from `begin` to `end`.
namespace generic {
template <class Call>
void cpu_kernel(const Call& call, u64 begin, u64 end);
}
namespace avx2 {
template <class Call>
void cpu_kernel(const Call& call, u64 begin, u64 end);
}
namespace avx512 {
template <class Call>
void cpu_kernel(const Call& call, u64 begin, u64 end);
}
namespace neon {
template <class Call>
void cpu_kernel(const Call& call, u64 begin, u64 end);
}

namespace cpu {

enum class Isa { kGeneric, kAvx2, kAvx512, kNeon };

// Throws std::invalid_argument if TINSMITH_CPU_ISA names one that the processor lacks.
Isa chosen_isa();

template <class Call>
auto* kernel_for() {
  [[maybe_unused]] const Isa isa = chosen_isa();
#if defined(__x86_64__)
  if (isa == Isa::kAvx512) return &avx512::cpu_kernel<Call>;
  if (isa == Isa::kAvx2) return &avx2::cpu_kernel<Call>;
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return &neon::cpu_kernel<Call>;
#endif
  return &generic::cpu_kernel<Call>;
}

}  // namespace cpu
}  // namespace tinsmith
