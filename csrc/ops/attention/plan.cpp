#include "ops/attention/plan.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <stdexcept>

#include "core/operand.h"

namespace tinsmith::ops {
namespace {

// A line for each pass, in the order of AttentionPass, and an entry for each width.
using SizeTable = std::array<std::array<AttentionSizes, 3>, 4>;

// Metal has 32 KiB of group memory. No lane sums more than 64 floats, which leaves it registers for the rest.
constexpr SizeTable kMetalNarrow = {{
    {{{64, 4, 32, 32, 2, 64, 3}, {128, 4, 32, 32, 1, 128, 3}, {256, 4, 16, 16, 1, 128, 2}}},
    {{{64, 1, 16, 16, 1, 64, 1}, {128, 1, 16, 16, 1, 128, 1}, {256, 1, 16, 16, 1, 128, 1}}},
    {{{64, 4, 32, 32, 2, 64, 3}, {128, 4, 32, 32, 1, 128, 2}, {256, 4, 16, 16, 1, 128, 2}}},
    {{{64, 4, 32, 32, 2, 64, 2}, {128, 4, 32, 32, 1, 64, 2}, {256, 4, 16, 16, 1, 64, 2}}},
}};
constexpr SizeTable kMetalFloat = {{
    {{{64, 4, 32, 32, 1, 64, 2}, {128, 4, 16, 16, 1, 128, 2}, {256, 4, 8, 8, 1, 128, 2}}},
    {{{64, 1, 16, 16, 1, 64, 1}, {128, 1, 8, 8, 1, 128, 1}, {256, 1, 8, 8, 1, 128, 1}}},
    {{{64, 4, 32, 32, 1, 64, 2}, {128, 4, 16, 16, 1, 128, 2}, {256, 4, 8, 8, 1, 128, 2}}},
    {{{64, 4, 32, 16, 1, 64, 2}, {128, 4, 16, 16, 1, 64, 2}, {256, 4, 8, 8, 1, 64, 2}}},
}};

// Every CUDA card with these tensor cores grants a group 99 KiB. The 16-bit sizes were the fastest tried on an H200.
constexpr SizeTable kCudaNarrow = {{
    {{{64, 4, 64, 64, 2, 64, 3}, {128, 4, 64, 64, 2, 128, 2}, {256, 8, 32, 16, 2, 256, 1}}},
    {{{64, 1, 16, 16, 2, 64, 1}, {128, 1, 16, 16, 2, 128, 1}, {256, 1, 16, 16, 2, 256, 1}}},
    {{{64, 4, 64, 32, 2, 64, 3}, {128, 4, 64, 32, 2, 128, 2}, {256, 8, 32, 16, 2, 128, 1}}},
    {{{64, 4, 64, 64, 2, 64, 2}, {128, 4, 64, 16, 2, 128, 2}, {256, 8, 32, 16, 2, 64, 1}}},
}};
constexpr SizeTable kCudaFloat = {{
    {{{64, 4, 32, 32, 2, 64, 2}, {128, 4, 32, 32, 2, 128, 2}, {256, 4, 8, 8, 2, 128, 1}}},
    {{{64, 1, 16, 16, 2, 64, 1}, {128, 1, 8, 8, 2, 128, 1}, {256, 1, 8, 8, 2, 128, 1}}},
    {{{64, 4, 32, 32, 2, 64, 2}, {128, 4, 32, 16, 2, 128, 2}, {256, 4, 8, 8, 2, 128, 1}}},
    {{{64, 4, 32, 16, 2, 64, 2}, {128, 4, 32, 16, 2, 64, 2}, {256, 4, 8, 8, 2, 64, 1}}},
}};

constexpr int kCachedHeads = 16;  // whose keys and values a CUDA card's cache holds together, roughly
constexpr int kDecodingGroups = 1024;
constexpr int kLeastSplitKeys = 128;
constexpr int kMostSplits = 128;

int rounded_up_quotient(int count, int size) { return (count + size - 1) / size; }

int first_seen_key(const AttentionShared& shared) {
  return std::clamp(shared.diagonal - shared.window + 1, 0, shared.keys);
}

// Padding and segments, which the host does not read, can only lessen it.
u64 group_operations(const AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, int rank) {
  const bool owns_keys = pass == AttentionPass::kBackwardKeys;
  const int heads = owns_keys ? 1 : shared.group_heads;
  const int first_row = (owns_keys ? rank : shared.tiles - 1 - rank) * sizes.rows();
  const int offset = owns_keys ? -shared.diagonal : shared.diagonal - shared.window + 1;
  const int first = std::max(first_row / heads + offset, 0);
  const int stop = std::min((first_row + sizes.rows() - 1) / heads + offset + shared.window,
                            owns_keys ? shared.queries : shared.keys);
  const auto streamed = static_cast<u64>(std::max((stop - first) / shared.splits, sizes.tile)) *
                        static_cast<u64>(owns_keys ? shared.group_heads : 1);
  const int score_matmuls = owns_keys || pass == AttentionPass::kBackwardQueries ? 2 : 1;
  const int columns = score_matmuls * sizes.width + (owns_keys ? 2 : 1) * sizes.part;
  return 2 * streamed * static_cast<u64>(sizes.rows()) * static_cast<u64>(columns);
}

}  // namespace

u32 AttentionSizes::scratch_bytes(int type) const {
  constexpr int kChunk = kWideBytes;
  return static_cast<u32>(stages * tile * (2 * (width * element_bytes(type) + kChunk) + kChunk) + simd_groups * kChunk);
}

AttentionSizes attention_sizes(AttentionPass pass, int type, int width, Dialect tuning) {
  const SizeTable& narrow = tuning == Dialect::kMetal ? kMetalNarrow : kCudaNarrow;
  const SizeTable& wide = tuning == Dialect::kMetal ? kMetalFloat : kCudaFloat;
  for (const AttentionSizes& sizes : (type == kFloat32 ? wide : narrow).at(static_cast<std::size_t>(pass))) {
    if (width <= sizes.width) return sizes;
  }
  throw std::invalid_argument("tinsmith attention: the heads are too wide for the kernel");
}

int attention_splits(const AttentionShared& shared) {
  if (shared.queries > 1 && shared.queries * shared.group_heads > kSimdRows) return 0;
  const int useful = rounded_up_quotient(shared.keys - first_seen_key(shared), kLeastSplitKeys);
  return std::clamp(std::min(useful, kDecodingGroups / (shared.batch * shared.key_heads)), 1, kMostSplits);
}

u32 lay_out_grid(AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, Dialect tuning) {
  const int heads = shared.batch * shared.key_heads;
  const int rows = pass == AttentionPass::kBackwardKeys ? shared.keys : shared.queries * shared.group_heads;
  const int summed = pass == AttentionPass::kBackwardQueries ? shared.width
                     : pass == AttentionPass::kBackwardKeys  ? std::max(shared.width, shared.value_width)
                                                             : shared.value_width;
  // In one bundle, neighbouring groups cost the same, so that a slice ends on all cores at once.
  shared.bundle = tuning == Dialect::kMetal ? heads : std::min(heads, kCachedHeads);
  shared.tiles = rounded_up_quotient(rows, sizes.rows());
  shared.parts = rounded_up_quotient(summed, sizes.part);
  shared.splits = pass == AttentionPass::kDecoding ? attention_splits(shared) : 1;
  shared.first_key = first_seen_key(shared);
  shared.split_keys =
      rounded_up_quotient(rounded_up_quotient(shared.keys - shared.first_key, shared.splits), sizes.tile) * sizes.tile;
  const std::int64_t groups = std::int64_t{heads} * shared.tiles * shared.parts * shared.splits;
  if (groups > std::numeric_limits<int>::max())
    throw std::invalid_argument("tinsmith attention: the call is too large");
  return static_cast<u32>(groups);
}

u32 slice_end(const AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, u32 first,
              u64 operations) {
  const auto rank_groups = static_cast<u32>(shared.batch * shared.key_heads * shared.splits * shared.parts);
  u32 end = first;
  for (u32 rank = first / rank_groups; rank < static_cast<u32>(shared.tiles); ++rank) {
    const u64 each = group_operations(shared, pass, sizes, static_cast<int>(rank));
    const u32 left = (rank + 1) * rank_groups - end;
    const auto taken = static_cast<u32>(std::min<u64>(left, operations / each));
    end += taken;
    operations -= taken * each;
    if (taken < left) break;
  }
  return std::max(end, first + 1);
}

}  // namespace tinsmith::ops
