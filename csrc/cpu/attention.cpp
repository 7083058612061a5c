#include "cpu/attention.h"

#include <algorithm>
#include <memory>

#include "core/launch_counts.h"
#include "core/operand.h"
#include "cpu/attention_work.h"
#include "cpu/kernel.h"

namespace tinsmith::cpu {
namespace {

using Pass = AttentionTask::Pass;

constexpr u64 kWantedItems = 32;          // enough for the cores of most machines
constexpr u64 kLeastPartRows = 512;       // a part's sums must be cleared and added up, whatever its size
constexpr u64 kMostSumFloats = 1U << 24;  // unless a single part needs more

u64 key_heads_of(const AttentionShared& shared) {
  return static_cast<u64>(shared.batch) * static_cast<u64>(shared.key_heads);
}

int parts_for(const AttentionShared& shared, u64 most) {
  const u64 rows = static_cast<u64>(shared.queries) * static_cast<u64>(shared.group_heads);
  const u64 parts = std::min({divide_up(kWantedItems, key_heads_of(shared)), rows / kLeastPartRows, most});
  return static_cast<int>(std::max<u64>(parts, 1));
}

u64 whole_tiles(int width) { return divide_up(static_cast<u64>(width), kMostTileRows) * kMostTileRows; }

void each_item(Pass pass, const AttentionWork& work, const ParallelFor& parallel_for) {
  const auto kernel = kernel_for<AttentionTask>();
  parallel_for(key_heads_of(work.call.shared) * static_cast<u64>(work.parts), [&](u64 begin, u64 end) {
    const std::unique_ptr<AttentionScratch> scratch(new AttentionScratch);  // make_unique would clear it
    kernel({pass, &work, scratch.get()}, begin, end);
  });
  count_launch("attention", "cpu");
}

}  // namespace

void attention_forward(const AttentionOperands& call, const ParallelFor& parallel_for) {
  const AttentionWork work{.call = call, .gradients = {}, .parts = parts_for(call.shared, kWantedItems)};
  each_item(Pass::kForward, work, parallel_for);
}

void attention_backward(const AttentionOperands& call, const AttentionGradients& gradients,
                        const ParallelFor& parallel_for) {
  const AttentionShared& shared = call.shared;
  AttentionWork work{.call = call, .gradients = gradients};
  work.sum_keys = static_cast<u64>(shared.keys) + kTileKeys;
  work.value_column = whole_tiles(shared.width);
  work.sum_width = work.value_column + whole_tiles(shared.value_width);
  const u64 floats = key_heads_of(shared) * work.sum_keys * work.sum_width;
  work.parts = parts_for(shared, kMostSumFloats / floats);
  const std::unique_ptr<float[]> sums(new float[floats * static_cast<u64>(work.parts)]);  // each item clears its own
  work.sums = sums.get();

  each_item(Pass::kBackward, work, parallel_for);
  const auto kernel = kernel_for<AttentionTask>();
  parallel_for(key_heads_of(shared), [&](u64 begin, u64 end) { kernel({Pass::kSums, &work, nullptr}, begin, end); });
}

}  // namespace tinsmith::cpu
