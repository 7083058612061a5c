// Storing a token in a cache: the GPU kernel's variants, their launch plan, and the checks of a call.
#include "core/cache_write.h"

#include <vector>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

Kernel cache_write_kernel(int type) {
  Kernel kernel = typed_kernel("cache_write", "cache_write", {type}, kRowThreads);
  kernel.slots = {reads(type), {"u64", false}, writes(type)};
  kernel.shared = TS_STRUCT(CacheWriteBatch);
  kernel.item = TS_STRUCT(CacheWriteItem);
  return kernel;
}

CacheWriteCall describe(const Target& target, const Tensor& cache, const Tensor& token, const Tensor& slot) {
  target.require(cache.dim() == 4 && token.dim() == 4 && token.size(0) == cache.size(0) &&
                     token.size(1) == cache.size(1) && token.size(2) == 1 && token.size(3) == cache.size(3),
                 "the token", "must be [batch, heads, 1, width] for a cache of [batch, heads, capacity, width]");
  target.require(token.dtype == cache.dtype, "the token", "must have the cache's dtype");
  target.require(static_cast<u64>(token.numel) <= kSliceElements, "the token", "is too large");
  return {.cache = target.contiguous(cache, "the cache"),
          .token = target.rows_like(token, token, "the token"),
          .slot = target.elements(slot, Dtype::kInt64, 1, "the slot"),
          .shape = {.batch_stride = token.step(0),
                    .head_stride = token.step(1),
                    .heads = target.axis_size(cache, 1),
                    .capacity = target.axis_size(cache, 2),
                    .width = target.axis_size(cache, 3),
                    .count = static_cast<u32>(token.numel)}};
}

void cache_write(const Target& target, const std::vector<Tensor>& caches, const std::vector<Tensor>& tokens,
                 const Tensor& slot) {
  target.require(caches.size() == tokens.size(), "each cache", "needs a token");
  std::vector<CacheWriteCall> calls;
  for (std::size_t index = 0; index < caches.size(); ++index) {
    target.require(caches[index].dtype == caches[0].dtype, "the caches", "must have one dtype");
    const CacheWriteCall call = describe(target, caches[index], tokens[index], slot);
    if (call.cache.count != 0) calls.push_back(call);
  }
  if (target.gpu() == nullptr) {
    for (const CacheWriteCall& call : calls) cpu::run(call, target.threads());
  } else if (!calls.empty()) {
    Batch batch(CacheWriteBatch{});
    for (const CacheWriteCall& call : calls) {
      batch.add({call.token.handle, call.slot, call.cache.handle}, call.shape,
                divide_up(call.shape.count, kRowThreads));
    }
    target.gpu()->launch(cache_write_kernel(calls[0].cache.type), batch);
  }
}

}  // namespace

void register_cache_write(Registry& registry) {
  registry.add_op<cache_write>(
      "cache_write_kernel(Tensor(a!)[] caches, Tensor[] tokens, Tensor slot, bool emulate) -> ()");
  for (const int type : kTypes) registry.add_kernel(cache_write_kernel(type));
}

}  // namespace tinsmith::ops
