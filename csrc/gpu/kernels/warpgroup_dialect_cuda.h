// The words of warpgroup_dialect.h over Hopper's wgmma.
#pragma once

#include "gpu/kernels/matrix_dialect.h"

namespace tinsmith {
namespace TS_LANES {

#define TS_SUMS(sums) "+f"((sums).at[0][0]), "+f"((sums).at[0][1]), "+f"((sums).at[1][0]), "+f"((sums).at[1][1])

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TS_HAS_WARPGROUPS
#define TS_ON_HOPPER(...) asm volatile(__VA_ARGS__ : "memory")

// The address, the step to the next panel of 64 lines and that to the next 8 lines, all in units of 16 bytes; and that
// the swizzle is of 128 bytes.
TS_FUNCTION u64 warpgroup_operand(const uint4* corner) {
  return u64((group_address(corner) >> 4 & 0x3fffU) + (64U * 8U << 16)) | u64(8 * 8) << 32 | u64(1) << 62;
}

#define TS_FOUR_SUMS(k) TS_SUMS(sums[k]), TS_SUMS(sums[(k) + 1]), TS_SUMS(sums[(k) + 2]), TS_SUMS(sums[(k) + 3])
#define TS_WGMMA(types)                                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." types                                         \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "    \
               "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, " \
               "%37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, " \
               "%55, %56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, %66;"                   \
               : TS_FOUR_SUMS(0), TS_FOUR_SUMS(4), TS_FOUR_SUMS(8), TS_FOUR_SUMS(12)                        \
               : "l"(warpgroup_operand(left)), "l"(warpgroup_operand(right)), "n"(RightTransposed ? 0 : 1))

template <int Type, bool RightTransposed>
TS_FUNCTION void start_warpgroup_product(Fragments* sums, const uint4* left, const uint4* right) {
  if constexpr (Type == kBFloat16) TS_WGMMA("bf16.bf16");
  if constexpr (Type == kFloat16) TS_WGMMA("f16.f16");
}
#else
#define TS_ON_HOPPER(...)
#endif

TS_FUNCTION void begin_products() { TS_ON_HOPPER("wgmma.fence.sync.aligned;" : :); }
TS_FUNCTION void end_products() { TS_ON_HOPPER("wgmma.commit_group.sync.aligned;" : :); }
TS_FUNCTION void show_to_warpgroups() { TS_ON_HOPPER("fence.proxy.async.shared::cta;" : :); }
TS_FUNCTION void settle(Fragments& sums) { TS_ON_HOPPER("" : TS_SUMS(sums) :); }

template <int Pending>
TS_FUNCTION void await_products_but() {
  TS_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" : : "n"(Pending));
}

TS_FUNCTION u32 uniform(u32 value) { return __shfl_sync(~0U, value, 0); }

TS_FUNCTION void start_word_copy(u32* target, const u32* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(group_address(target)), "l"(source) : "memory");
}

// Unlike __byte_perm, it does not mask the nibbles.
TS_FUNCTION u32 choose_bytes(u32 first, u32 second, u32 nibbles) {
  u32 chosen;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(first), "r"(second), "r"(nibbles));
  return chosen;
}

}  // namespace TS_LANES
}  // namespace tinsmith
