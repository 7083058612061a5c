// The host's spelling of the words that code shared with the GPU is written in.
//
// Shared code keeps to the subset of C++14 that is also MSL and CUDA (docs/msl-checker.md). When a kernel's text is
// assembled, gpu/kernels/dialect_metal.h or dialect_cuda.h takes this file's place.
//
// An op's header here has up to three sections:
//   - The scalars of its kernels, which all code sees.
//   - Under TS_LANES, its maths, which the CPU's kernels and the GPU's see. core/reduce.h explains lanes.
//   - Under TS_HOST, the description of a call. It is left out of a GPU's text, and holds no other #if.
#pragma once

#include <cstdint>

#define TS_HOST
#define TS_FUNCTION inline __attribute__((always_inline))
#define TS_COLD_FUNCTION inline
#define TS_CONSTEXPR inline constexpr
#define TS_THREAD
#define TS_CONSTANT const
#define TS_DEVICE
#define TS_UNROLL _Pragma("GCC unroll 16")
#define TS_ROLLED _Pragma("GCC unroll 1")

namespace tinsmith {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

}  // namespace tinsmith
