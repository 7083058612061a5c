// The words of warpgroup_dialect.h, where there are no warpgroups.
#pragma once

#include "gpu/kernels/matrix_dialect.h"

namespace tinsmith {
namespace TS_LANES {

TS_FUNCTION void begin_products() {}
TS_FUNCTION void end_products() {}
TS_FUNCTION void show_to_warpgroups() {}
TS_FUNCTION void settle(TS_THREAD Fragments& /*sums*/) {}

template <int Pending>
TS_FUNCTION void await_products_but() {}

TS_FUNCTION u32 uniform(u32 value) { return value; }

TS_FUNCTION void start_word_copy(TS_GROUP u32* target, const TS_DEVICE u32* source) { *target = *source; }

TS_FUNCTION u32 choose_bytes(u32 first, u32 second, u32 nibbles) {
  u32 chosen = 0U;
  TS_UNROLL
  for (u32 k = 0U; k < 4U; ++k) {
    const u32 named = nibbles >> (4U * k) & 7U;
    chosen |= ((named < 4U ? first : second) >> (named % 4U * 8U) & 0xffU) << (8U * k);
  }
  return chosen;
}

}  // namespace TS_LANES
}  // namespace tinsmith
