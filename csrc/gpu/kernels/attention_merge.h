// Joins the splits of one query: their outputs, each weighed by its share of the softmax's total.
#pragma once

#include "gpu/kernels/attention_sinks.h"

namespace tinsmith {
namespace TS_LANES {

template <int Type>
TS_FUNCTION void attention_merge(const TS_DEVICE float* split_outputs, const TS_DEVICE float* split_statistics,
                                 const TS_DEVICE float* sinks, TS_DEVICE Stored<Type>* output,
                                 TS_DEVICE float* statistics, TS_CONSTANT AttentionShared& shared,
                                 TS_CONSTANT AttentionItem& item, u32 group, u32 thread_index) {
  const int column = 2 * int(thread_index);
  if (column >= shared.value_width) return;
  const int heads = shared.key_heads * shared.group_heads;
  const int query = int(item.first_group + group);
  const u64 all_queries = u64(shared.batch * heads) * u64(shared.queries);

  float peak = kLeastPeak;
  for (int split = 0; split < shared.splits; ++split) {
    const u64 index = u64(split) * all_queries + u64(query);
    const float own_peak = split_statistics[2 * index];
    peak = maximum(peak, as_bits(split_statistics[2 * index + 1]) == as_bits(kNoKeys) ? kLeastPeak : own_peak);
  }
  float total = 0.0F;
  float mixed[2] = {0.0F, 0.0F};
  for (int split = 0; split < shared.splits; ++split) {
    const u64 index = u64(split) * all_queries + u64(query);
    const float log_total = split_statistics[2 * index + 1];
    const float below_peak = split_statistics[2 * index] - peak;
    const float weight = power_of_two(as_bits(log_total) == as_bits(kNoKeys) ? kHiddenScore : below_peak + log_total);
    const TS_DEVICE float* pair = split_outputs + index * u64(shared.value_width) + column;
    total += weight;
    mixed[0] = fused(weight, pair[0], mixed[0]);
    mixed[1] = fused(weight, pair[1], mixed[1]);
  }

  const int head = query / shared.queries;
  const Ending ending = end_softmax(peak, total, sinks, head % heads, shared);
  store_pair<Type>(output + row_offset(shared.output, head / heads, head % heads, query % shared.queries) + column,
                   rounded_pair<Type>(mixed[0] * ending.factor, mixed[1] * ending.factor));
  if (column == 0) {
    statistics[2 * u64(query)] = ending.peak;
    statistics[2 * u64(query) + 1] = ending.log_total;
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
