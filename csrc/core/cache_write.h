// Stores one token's key or value in a cache, at a slot that is read on the device.
#pragma once

#include "core/rows.h"

namespace tinsmith {

// The cache is contiguous, [batch, heads, capacity, width]. The shape is the item's, so that both share a launch.
struct CacheWriteItem {
  u64 batch_stride;  // of the token, in elements
  u64 head_stride;
  u32 heads;
  u32 capacity;
  u32 width;
  u32 count;  // the token's elements
};

struct CacheWriteBatch {
  u64 unused;
};

}  // namespace tinsmith

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

struct CacheWriteCall {
  Operand cache{};
  Operand token{};
  void* slot = nullptr;  // one int64. Outside the capacity, nothing is written.
  CacheWriteItem shape{};

  // An item is one head of one row.
  [[nodiscard]] Work work() const { return {"cache_write", shape.count / shape.width, shape.width}; }
};

}  // namespace tinsmith
#endif  // TS_HOST
