// Stores a range of a token's heads in a cache.
#include "cpu/kernels/rows.h"

#include "core/cache_write.h"

namespace tinsmith::TS_LANES {

template <>
void cpu_kernel(const CacheWriteCall& call, u64 begin, u64 end) {
  const CacheWriteItem& shape = call.shape;
  const u64 slot = read<u64>(call.slot);
  if (slot >= shape.capacity) return;
  with_type(call.cache.type, [&]<int Type>() {
    for (u64 item = begin; item < end; ++item) {
      const u64 source = item / shape.heads * shape.batch_stride + item % shape.heads * shape.head_stride;
      std::memcpy(elements_of<Type>(call.cache) + (item * shape.capacity + slot) * shape.width,
                  elements_of<Type>(call.token) + source, shape.width * sizeof(Stored<Type>));
    }
  });
}

}  // namespace tinsmith::TS_LANES
