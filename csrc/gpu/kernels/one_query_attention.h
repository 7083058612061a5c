// One query's attention. A group has one head, and each team of neighbouring lanes takes its share of the keys.
//
// A lane holds one run of the query, and of each key and value. It starts the reads of a whole round of keys before it
// waits for any, and those of hidden keys too: waiting for the mask first would cost more than they do.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/one_query_attention.h"
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kOneQuerySimdGroups = int(kRowThreads) / kSimdWidth;

struct OneQueryScratch {
  float mixed[kOneQuerySimdGroups][kOneQueryMostWidth];
  float peak[kOneQuerySimdGroups];
  float total[kOneQuerySimdGroups];
};

// Over the teams of a SIMD group, for each lane of a team.
template <int Team>
TS_FUNCTION float sum_over_teams(float value) {
  TS_UNROLL
  for (int distance = Team; distance < kSimdWidth; distance *= 2) value += as_float(exchange(as_bits(value), distance));
  return value;
}

// A team has `Team` lanes, whose runs cover the wider of a key and a value.
template <int Type, int Team>
TS_FUNCTION void one_query_attention(const TS_DEVICE Stored<Type>* queries, const TS_DEVICE Stored<Type>* keys,
                                     const TS_DEVICE Stored<Type>* values, const TS_DEVICE u8* masks,
                                     const TS_DEVICE float* sinks, TS_DEVICE Stored<Type>* outputs,
                                     TS_CONSTANT OneQueryShared& shared, TS_CONSTANT RowSlice& item,
                                     TS_GROUP OneQueryScratch& scratch, u32 group, u32 thread_index) {
  enum : int { kTeams = int(kRowThreads) / Team, kRound = Type == kFloat32 ? 4 : 8 };  // 64 words of keys and values
  const u32 index = u32(item.first) + group;
  const u32 row = index / shared.heads;
  const u32 head = index % shared.heads;
  const u64 first_key = u64(index / shared.group_heads) * shared.keys;
  const u32 column = thread_index % u32(Team) * kRowRun;
  const u32 key_run = column < shared.width ? kRowRun : 0U;
  const u32 value_run = column < shared.value_width ? kRowRun : 0U;
  const Run<Type> query =
      read_run<Type>(queries + row * shared.query_batch + head * shared.query_head + column, key_run, 1U);

  float peak = kLeastPeak;  // the same in all of a SIMD group
  float total = 0.0F;
  float mixed[kRun] = {};
  TS_ROLLED
  for (u32 start = 0U; start < shared.keys; start += u32(kTeams * kRound)) {
    Run<Type> key_runs[kRound];
    Run<Type> value_runs[kRound];
    u32 shown[kRound];
    TS_UNROLL
    for (int turn = 0; turn < kRound; ++turn) {
      const u32 wanted = start + u32(turn * kTeams) + thread_index / u32(Team);
      const u32 key = wanted < shared.keys ? wanted : 0U;
      shown[turn] = u32(masks[u64(row) * shared.keys + key]) * (wanted < shared.keys ? 1U : 0U);
      key_runs[turn] = read_run<Type>(keys + (first_key + key) * shared.width + column, key_run, 1U);
      value_runs[turn] = read_run<Type>(values + (first_key + key) * shared.value_width + column, value_run, 1U);
    }
    float scores[kRound];
    const float before = peak;
    TS_UNROLL
    for (int turn = 0; turn < kRound; ++turn) {
      float product = 0.0F;
      TS_UNROLL
      for (int k = 0; k < kRun; ++k) {
        product = fused(value_at<Type>(query, k), value_at<Type>(key_runs[turn], k), product);
      }
      scores[turn] = reduce_sum<Team>(product);
    }
    TS_UNROLL
    for (int turn = 0; turn < kRound; ++turn) {
      scores[turn] = shown[turn] != 0U ? one_query_score(scores[turn], shared) : kHiddenScore;
      peak = maximum(peak, scores[turn]);
    }
    TS_UNROLL
    for (int distance = Team; distance < kSimdWidth; distance *= 2) {
      peak = maximum(peak, as_float(exchange(as_bits(peak), distance)));
    }
    const float fade = power_of_two(before - peak);
    total *= fade;
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) mixed[k] *= fade;
    TS_UNROLL
    for (int turn = 0; turn < kRound; ++turn) {
      if (shown[turn] == 0U) continue;  // its value may be NaN
      const float weight = power_of_two(scores[turn] - peak);
      total += weight;
      TS_UNROLL
      for (int k = 0; k < kRun; ++k) mixed[k] = fused(weight, value_at<Type>(value_runs[turn], k), mixed[k]);
    }
  }

  const u32 simd_group = thread_index / u32(kSimdWidth);
  const u32 lane = thread_index % u32(kSimdWidth);
  total = sum_over_teams<Team>(total);
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) {
    const float sum = sum_over_teams<Team>(mixed[k]);
    if (lane < u32(Team)) scratch.mixed[simd_group][column + u32(k)] = sum;
  }
  if (lane == 0U) {
    scratch.peak[simd_group] = peak;
    scratch.total[simd_group] = total;
  }
  group_barrier();

  // From here on a thread has one channel of the output.
  if (thread_index < shared.value_width) {
    const float sink = shared.has_sinks != 0U ? one_query_sink(sinks[head]) : kHiddenScore;
    peak = sink;
    TS_UNROLL
    for (int other = 0; other < kOneQuerySimdGroups; ++other) peak = maximum(peak, scratch.peak[other]);
    float sum = 0.0F;
    total = 0.0F;
    TS_UNROLL
    for (int other = 0; other < kOneQuerySimdGroups; ++other) {
      const float share = power_of_two(scratch.peak[other] - peak);
      sum = fused(share, scratch.mixed[other][thread_index], sum);
      total = fused(share, scratch.total[other], total);
    }
    const float output = as_bits(total) == 0U ? 0.0F : sum / (total + power_of_two(sink - peak));
    outputs[u64(index) * shared.value_width + thread_index] = Stored<Type>(nearest<Type>(output));
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
