// Stores a token in a cache. A thread moves one element.
#pragma once

#include "gpu/kernels/runs.h"
// This is written over the lanes above.
#include "core/cache_write.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type>
TS_FUNCTION void cache_write(const TS_DEVICE Stored<Type>* token, const TS_DEVICE u64* slots,
                             TS_DEVICE Stored<Type>* cache, TS_CONSTANT CacheWriteBatch& /*shared*/,
                             TS_CONSTANT CacheWriteItem& item, u32 group, u32 thread_index) {
  const u32 element = group * kRowThreads + thread_index;
  if (element >= item.count) return;
  const u32 row = element / item.width;
  const u32 column = element % item.width;
  const u64 slot = slots[0];
  const Stored<Type> value = token[row / item.heads * item.batch_stride + row % item.heads * item.head_stride + column];
  if (slot < item.capacity) cache[(u64(row) * item.capacity + slot) * item.width + column] = value;
}

}  // namespace TS_LANES
}  // namespace tinsmith
