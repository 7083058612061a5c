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
using SizeTable = std::array<std::array<AttentionSizes, kPaddedWidths.size()>, 4>;

// Metal has 32 KiB of group memory, and about 128 words for a lane, of which its matrices may take 112.
// clang-format off
constexpr SizeTable kMetalNarrow = {{
  {{{64, 4, 32, 32, 2, 64, 3}, {128, 4, 32, 32, 1, 128, 3},       {256, 4, 16, 16, 1, 128, 1, 2},    {512, 2, 16, 16, 1, 64, 1, 4, 1, 2}}},
  {{{64, 1, 16, 16, 1, 64, 1}, {128, 1, 16, 16, 1, 128, 1},       {256, 1, 16, 16, 1, 128, 1, 2},    {512, 1, 16, 16, 1, 64, 1, 4, 1, 2}}},
  {{{64, 4, 32, 32, 2, 64, 3}, {128, 4, 16, 16, 2, 64, 2, 1, 2},  {256, 2, 16, 16, 1, 64, 2, 2, 2},  {512, 1, 16, 16, 1, 32, 2, 4, 2, 2}}},
  {{{64, 4, 48, 16, 2, 64, 3}, {128, 2, 16, 16, 2, 128, 3, 1, 2}, {256, 2, 16, 16, 1, 128, 1, 2, 2}, {512, 1, 16, 16, 1, 64, 1, 4, 2, 2}}},
}};
constexpr SizeTable kMetalFloat = {{
  {{{64, 4, 32, 32, 1, 64, 2},       {128, 4, 16, 16, 1, 64, 1, 2},    {256, 2, 8, 8, 1, 64, 1, 4},    {512, 1, 8, 8, 1, 32, 1, 8, 1, 2}}},
  {{{64, 1, 16, 16, 1, 64, 1},       {128, 1, 8, 8, 1, 64, 1, 2},      {256, 1, 8, 8, 1, 64, 1, 4},    {512, 1, 8, 8, 1, 32, 1, 8, 1, 2}}},
  {{{64, 4, 32, 16, 1, 64, 2},       {128, 4, 16, 16, 1, 64, 1, 1, 2}, {256, 2, 8, 8, 1, 64, 1, 2, 2}, {512, 1, 8, 8, 1, 32, 1, 4, 2, 2}}},
  {{{64, 4, 32, 16, 1, 64, 1, 1, 2}, {128, 2, 16, 16, 1, 64, 1, 2, 2}, {256, 1, 8, 8, 1, 64, 1, 4, 2}, {512, 1, 8, 8, 1, 32, 1, 4, 2, 2}}},
}};

// Every CUDA card with these tensor cores grants a group 99 KiB. The 16-bit sizes were the fastest tried on an H100
// or H200.
constexpr SizeTable kCudaNarrow = {{
  {{{64, 4, 64, 64, 2, 64, 3}, {128, 4, 64, 64, 2, 128, 2}, {256, 8, 32, 16, 2, 256, 1},       {512, 4, 16, 16, 2, 256, 1, 2}}},
  {{{64, 1, 16, 16, 2, 64, 1}, {128, 1, 16, 16, 2, 128, 1}, {256, 1, 16, 16, 2, 256, 1},       {512, 1, 16, 16, 2, 128, 1, 4}}},
  {{{64, 4, 64, 32, 2, 64, 3}, {128, 4, 64, 32, 2, 128, 2}, {256, 4, 32, 32, 2, 128, 1, 1, 2}, {512, 2, 16, 16, 2, 128, 1, 2, 2}}},
  {{{64, 4, 64, 64, 2, 64, 2}, {128, 4, 64, 16, 2, 128, 2}, {256, 4, 32, 16, 2, 256, 1, 1, 2}, {512, 2, 16, 16, 2, 256, 1, 2, 2}}},
}};
constexpr SizeTable kCudaFloat = {{
  {{{64, 4, 32, 32, 2, 64, 2}, {128, 4, 32, 32, 2, 128, 2}, {256, 4, 8, 8, 2, 128, 1}, {512, 2, 8, 8, 2, 128, 1, 4}}},
  {{{64, 1, 16, 16, 2, 64, 1}, {128, 1, 8, 8, 2, 128, 1},   {256, 1, 8, 8, 2, 128, 1}, {512, 1, 8, 8, 2, 128, 1, 4}}},
  {{{64, 4, 32, 32, 2, 64, 2}, {128, 4, 32, 16, 2, 128, 2}, {256, 4, 8, 8, 2, 128, 1}, {512, 1, 8, 8, 2, 64, 1, 4, 2}}},
  {{{64, 4, 32, 16, 2, 64, 2}, {128, 4, 32, 16, 2, 64, 2},  {256, 4, 8, 8, 2, 64, 1},  {512, 1, 8, 8, 2, 128, 1, 4, 2}}},
}};
// clang-format on

constexpr int kCachedHeads = 16;  // whose keys and values a CUDA card's cache holds together, roughly
constexpr int kDecodingGroups = 1024;
constexpr int kLeastSplitKeys = 128;
constexpr int kMostSplits = 128;
constexpr int kAnyCount = std::numeric_limits<int>::max();
constexpr int kShortShare = 8;  // a group sees little if it sees no more than one row in so many

int rounded_up_quotient(int count, int size) { return (count + size - 1) / size; }

int first_seen_key(const AttentionShared& shared) {
  return std::clamp(shared.diagonal - shared.window + 1, 0, shared.keys);
}

// Padding and segments, which the host does not read, can only lessen it.
u64 group_operations(const AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, int rank,
                     int most_seen) {
  const bool owns_keys = pass == AttentionPass::kBackwardKeys;
  const int heads = owns_keys ? 1 : shared.group_heads;
  const int first_row = (owns_keys ? rank : shared.tiles - 1 - rank) * sizes.rows();
  const int offset = owns_keys ? -shared.diagonal : shared.diagonal - shared.window + 1;
  const int first = std::max(first_row / heads + offset, 0);
  const int stop = std::min((first_row + sizes.rows() - 1) / heads + offset + shared.window,
                            owns_keys ? shared.queries : shared.keys);
  const auto streamed = static_cast<u64>(std::max(std::min(stop - first, most_seen) / shared.splits, sizes.tile)) *
                        static_cast<u64>(owns_keys ? shared.group_heads : 1);
  const int columns = own_tensors(pass) * sizes.width + (owns_keys ? 2 : 1) * sizes.folds * sizes.summed(pass);
  return 2 * streamed * static_cast<u64>(sizes.rows()) * static_cast<u64>(columns);
}

// The group after the last of the slice that starts at `first`.
u32 slice_end(const AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, u32 first, int most_seen,
              u64 operations) {
  const auto rank_groups = static_cast<u32>(shared.batch * shared.key_heads * shared.splits * shared.parts);
  u32 end = first;
  for (u32 rank = first / rank_groups; rank < static_cast<u32>(shared.tiles); ++rank) {
    const u64 each = group_operations(shared, pass, sizes, static_cast<int>(rank), most_seen);
    const u32 left = (rank + 1) * rank_groups - end;
    const auto taken = static_cast<u32>(std::min<u64>(left, operations / each));
    end += taken;
    operations -= taken * each;
    if (taken < left) break;
  }
  return std::max(end, first + 1);
}

}  // namespace

u32 AttentionSizes::scratch_bytes(AttentionPass pass, int type) const {
  constexpr int kChunk = kWideBytes;
  const int tiles = stages * tile * (2 * (width / folds * element_bytes(type) + kChunk) + kChunk);
  const int posts = shares * sides == 1 ? kChunk : own_tensors(pass) * shares * rows() * step * element_bytes(kFloat32);
  return static_cast<u32>(tiles + posts + simd_groups() * kChunk);
}

int own_tensors(AttentionPass pass) {
  return pass == AttentionPass::kForward || pass == AttentionPass::kDecoding ? 1 : 2;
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
  shared.parts = rounded_up_quotient(std::min(summed, sizes.width / sizes.folds), sizes.summed(pass));
  if (pass != AttentionPass::kBackwardKeys)
    shared.splits = pass == AttentionPass::kDecoding ? attention_splits(shared) : 1;
  shared.first_key = first_seen_key(shared);
  shared.split_size =
      pass == AttentionPass::kBackwardKeys
          ? shared.group_heads / shared.splits
          : rounded_up_quotient(rounded_up_quotient(shared.keys - shared.first_key, shared.splits), sizes.tile) *
                sizes.tile;
  const std::int64_t groups = std::int64_t{heads} * shared.tiles * shared.parts * shared.splits;
  if (groups > std::numeric_limits<int>::max())
    throw std::invalid_argument("tinsmith attention: the call is too large");
  return static_cast<u32>(groups);
}

AttentionSlice slice_at(const AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, u32 groups,
                        u32 start, u64 operations) {
  const bool goes_twice = operations != 0 && shared.has_segments != 0 && pass != AttentionPass::kDecoding &&
                          slice_end(shared, pass, sizes, 0, kAnyCount, operations) < groups / kShortShare;
  const u32 last = goes_twice ? 2 * groups : groups;
  if (start >= last) throw std::invalid_argument("tinsmith attention: there is no such slice");
  AttentionItem item{.first_group = start % groups, .least_seen = 0, .most_seen = kAnyCount, .padding = 0};
  const int little = std::min(shared.window, shared.keys) / kShortShare;
  if (goes_twice && start < groups) item.most_seen = little;
  if (start >= groups) item.least_seen = little + 1;
  const u32 end =
      operations == 0 ? groups : slice_end(shared, pass, sizes, item.first_group, item.most_seen, operations);
  const u32 count = std::min(end - item.first_group, kMostSliceGroups);
  return {item, count, (start + count) % last};
}

}  // namespace tinsmith::ops
