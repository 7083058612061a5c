// One query's attention for a range of heads. A vector of keys is scored at a time, and hidden ones are never read.
#include "cpu/kernels/rows.h"

#include "core/one_query_attention.h"
#include "core/reduce.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr u64 kMostVectors = kOneQueryMostWidth / kWidth;

template <int Type>
void attend(const OneQueryCall& call, u64 item) {
  const OneQueryShared shared = call.shared;  // a copy, which the stores cannot alias
  const u64 row = item / shared.heads;
  const u64 head = item % shared.heads;
  const u64 first_key = item / shared.group_heads * shared.keys;
  const auto* const keys = elements_of<Type>(call.key) + first_key * shared.width;
  const auto* const values = elements_of<Type>(call.value) + first_key * shared.value_width;
  const u8* const mask = static_cast<const u8*>(call.mask) + row * shared.keys;

  F32 query[kMostVectors];
  F32 mixed[kMostVectors] = {};
  const auto* const stored = elements_of<Type>(call.query) + row * shared.query_batch + head * shared.query_head;
  each_stretch(shared.width,
               [&](u64 at, u64 count) TS_INLINED { query[at / kWidth] = read_values<Type>(stored + at, count); });

  float peak = kLeastPeak;
  F32 totals{};
  for (u64 next = 0; next < shared.keys;) {
    u64 seen[kWidth];
    u32 seen_count = 0;
    for (; seen_count < kWidth && next < shared.keys; ++next) {
      if (mask[next] != 0) seen[seen_count++] = next;
    }
    float products[kWidth] = {};
    for (u32 lane = 0; lane < seen_count; ++lane) {
      const auto* const key = keys + seen[lane] * shared.width;
      F32 sums{};
      each_stretch(shared.width, [&](u64 at, u64 count) TS_INLINED {
        sums = fused(query[at / kWidth], read_values<Type>(key + at, count), sums);
      });
      products[lane] = reduce_sum<kWidth>(sums)[0];
    }
    const F32 scores = lane_indices() < seen_count ? one_query_score(read<F32>(products), shared) : splat(kHiddenScore);
    const float before = peak;
    for (int lane = 0; lane < kWidth; ++lane) peak = scores[lane] > peak ? scores[lane] : peak;
    const F32 fade = power_of_two(splat(before - peak));
    const F32 weights = power_of_two(scores - peak);
    totals = fused(totals, fade, weights);
    each_stretch(shared.value_width, [&](u64 at, u64 count) TS_INLINED {
      F32 sums = mixed[at / kWidth] * fade;
      for (u32 lane = 0; lane < seen_count; ++lane) {
        const F32 value = read_values<Type>(values + seen[lane] * shared.value_width + at, count);
        sums = fused(splat(float{weights[lane]}), value, sums);
      }
      mixed[at / kWidth] = sums;
    });
  }

  const float sink = shared.has_sinks != 0 ? one_query_sink(static_cast<const float*>(call.sinks)[head]) : kHiddenScore;
  const float both = sink > peak ? sink : peak;
  const F32 total = reduce_sum<kWidth>(totals);
  const F32 fade = power_of_two(splat(peak - both));
  const F32 factor = total[0] == 0 ? F32{} : fade / fused(total, fade, power_of_two(splat(sink - both)));
  auto* const outputs = elements_of<Type>(call.output) + item * shared.value_width;
  each_stretch(shared.value_width, [&](u64 at, u64 count) TS_INLINED {
    write_values<Type>(outputs + at, count, mixed[at / kWidth] * factor);
  });
}

}  // namespace

template <>
void cpu_kernel(const OneQueryCall& call, u64 begin, u64 end) {
  with_type(call.query.type, [&]<int Type>() {
    for (u64 item = begin; item < end; ++item) attend<Type>(call, item);
  });
}

}  // namespace tinsmith::TS_LANES
