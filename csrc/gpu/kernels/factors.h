// Adafactor's factors in three launches: the sums of strips, the totals of columns, and what a matrix has in common.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/factors.h"
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kFactorSimdGroups = kRowThreads / u32(kSimdWidth);
TS_CONSTEXPR u32 kFactorRuns = kFactorColumnsEach / kRowRun;

// Turns alternate between its halves, so that each needs only one barrier.
struct StripScratch {
  float sums[2][kFactorRowsAbreast][kFactorSimdGroups];
};

struct ColumnScratch {
  float sums[2][kRowThreads];
};

template <int Type>
struct RowPart {
  Run<Type> runs[kFactorRuns];
};

template <int Type>
TS_FUNCTION RowPart<Type> read_row_part(const TS_DEVICE Stored<Type>* gradients, TS_CONSTANT FactorsItem& item, u32 row,
                                        bool present, u32 column) {
  RowPart<Type> part;
  TS_UNROLL
  for (u32 run = 0; run < kFactorRuns; ++run) {
    const u32 first = column + run * item.team * kRowRun;
    part.runs[run] = read_run<Type>(gradients + u64(row) * item.columns + first,
                                    present ? run_length(first, item.columns) : 0U, item.wide);
  }
  return part;
}

template <int Type>
TS_FUNCTION float part_square_sum(const TS_THREAD RowPart<Type>& part) {
  float sum = 0.0F;
  TS_UNROLL
  for (u32 k = 0; k < kFactorColumnsEach; ++k) {
    const float value = value_at<Type>(part.runs[k / kRowRun], int(k % kRowRun));
    sum = fused(value, value, sum);
  }
  return sum;
}

// Guards the gradients, where their sum shows a need.
template <int Type>
TS_FUNCTION float guarded_square_sum(TS_THREAD RowPart<Type>& part) {
  const float sum = part_square_sum<Type>(part);
  if (!needs_guard(sum)) return sum;
  TS_UNROLL
  for (u32 run = 0; run < kFactorRuns; ++run) {
    TS_ROLLED
    for (int k = 0; k < kRun; ++k) shift_in(part.runs[run], nearest<Type>(guarded(value_at<Type>(part.runs[run], 0))));
  }
  return part_square_sum<Type>(part);
}

// A team does one strip. Where the rows are longer than it holds, it either sums them whole, or has one chunk of
// columns.
template <int Type>
TS_FUNCTION void adafactor_strips(const TS_DEVICE Stored<Type>* gradients, TS_DEVICE float* row_means,
                                  TS_DEVICE float* factors, TS_DEVICE Stored<kFloat32>* partials,
                                  TS_CONSTANT FactorsShared& shared, TS_CONSTANT FactorsItem& item,
                                  TS_GROUP StripScratch& scratch, u32 group, u32 thread_index) {
  const bool sums_rows = (item.sums & kSumsRows) != 0U;
  const bool sums_columns = (item.sums & kSumsColumns) != 0U;
  const u32 chunk_width = item.team * kFactorColumnsEach;
  const u32 chunks = sums_columns ? (item.columns + chunk_width - 1U) / chunk_width : 1U;
  const u32 unit = group * (kRowThreads / item.team) + thread_index / item.team;
  const u32 strip = item.first_strip + unit / chunks;
  const u32 member = thread_index % item.team;
  const u32 first_column = unit % chunks * chunk_width + member * kRowRun;
  const u32 end_row = strip < item.end_strip ? item.rows : 0U;
  const u32 first_row = strip < item.end_strip ? strip * item.strip_rows : 0U;
  const u32 width = in_whole_runs(item.columns);
  TS_DEVICE float* const row_factors = factors + item.factors_at + width;

  float sums[2][kFactorColumnsEach] = {};
  TS_ROLLED
  for (u32 turn = 0; turn < item.strip_rows / kFactorRowsAbreast; ++turn) {
    const u32 top = first_row + turn * kFactorRowsAbreast;
    float known[kFactorRowsAbreast];  // the row's old mean square, or else its factor
    float totals[kFactorRowsAbreast] = {};
    RowPart<Type> parts[kFactorRowsAbreast];
    TS_UNROLL
    for (u32 k = 0; k < kFactorRowsAbreast; ++k) {
      known[k] = top + k >= end_row ? 0.0F : sums_rows ? row_means[top + k] : row_factors[top + k];
    }
    u32 passed = 0U;
    do {
      TS_UNROLL
      for (u32 k = 0; k < kFactorRowsAbreast; ++k) {
        parts[k] = read_row_part<Type>(gradients, item, top + k, top + k < end_row, first_column + passed);
      }
      TS_UNROLL
      for (u32 k = 0; k < kFactorRowsAbreast; ++k) totals[k] += guarded_square_sum<Type>(parts[k]);
      passed += chunk_width;
    } while (!sums_columns && passed < item.columns);

    if (sums_rows) {
      TS_UNROLL
      for (u32 k = 0; k < kFactorRowsAbreast; ++k) {
        const float total = reduce_sum<kSimdWidth>(totals[k]);
        if (thread_index % u32(kSimdWidth) == 0U) scratch.sums[turn % 2U][k][thread_index / u32(kSimdWidth)] = total;
      }
      group_barrier();
      const u32 own = (thread_index - member) / u32(kSimdWidth);
      TS_UNROLL
      for (u32 k = 0; k < kFactorRowsAbreast; ++k) {
        const u32 other = member % kFactorSimdGroups;
        const float part = other < item.team / u32(kSimdWidth) ? scratch.sums[turn % 2U][k][own + other] : 0.0F;
        const float total = reduce_sum<int(kFactorSimdGroups)>(part);
        const float mean_square = next_mean_square(known[k], total, item.columns, shared, item);
        known[k] = inverse_root(mean_square);
        if (member == 0U && top + k < end_row) {
          row_means[top + k] = mean_square;
          row_factors[top + k] = known[k];
        }
      }
    }
    if (sums_columns) {
      TS_UNROLL
      for (u32 k = 0; k < kFactorRowsAbreast; ++k) {
        const float weight = row_weight(known[k], shared);
        TS_UNROLL
        for (u32 column = 0; column < kFactorColumnsEach; ++column) {
          const float value = value_at<Type>(parts[k].runs[column / kRowRun], int(column % kRowRun));
          sums[0][column] += value * value;
          sums[1][column] = fused(value * value, weight, sums[1][column]);
        }
      }
    }
  }

  TS_UNROLL
  for (u32 place = 0; place < 2U * kFactorRuns; ++place) {
    const u32 kind = place / kFactorRuns;
    const u32 column = first_column + place % kFactorRuns * item.team * kRowRun;
    if (sums_columns && end_row != 0U && column < width) {
      write_run<kFloat32>(partials + item.partials_at + u64(2U * strip + kind) * width + column, kRowRun, 1U,
                          run_of<kFloat32>(sums[kind] + place % kFactorRuns * kRowRun));
    }
  }
}

// A group adds up the strips of some columns. It leaves each one's load in the place of its factor.
TS_FUNCTION void adafactor_columns(const TS_DEVICE float* partials, TS_DEVICE float* column_means,
                                   TS_DEVICE float* factors, TS_CONSTANT FactorsShared& shared,
                                   TS_CONSTANT FactorsItem& item, TS_GROUP ColumnScratch& scratch, u32 group,
                                   u32 thread_index) {
  const u32 step = kRowThreads / kFactorColumnsAbreast;
  const u32 column = group * kFactorColumnsAbreast + thread_index % kFactorColumnsAbreast;
  const u32 strips = column < item.columns ? item.end_strip : 0U;
  const u32 width = in_whole_runs(item.columns);
  const u32 ahead = 8U;
  float sums[2] = {};
  for (u32 first = thread_index / kFactorColumnsAbreast; first < strips; first += ahead * step) {
    float terms[2U * ahead];
    TS_UNROLL
    for (u32 k = 0; k < 2U * ahead; ++k) {
      const u32 strip = first + k / 2U * step;
      terms[k] = strip < strips ? partials[item.partials_at + u64(2U * strip + k % 2U) * width + column] : 0.0F;
    }
    TS_UNROLL
    for (u32 k = 0; k < 2U * ahead; ++k) sums[k % 2U] += terms[k];
  }
  scratch.sums[0][thread_index] = sums[0];
  scratch.sums[1][thread_index] = sums[1];
  group_barrier();
  if (thread_index >= kFactorColumnsAbreast || strips == 0U) return;
  for (u32 other = thread_index + kFactorColumnsAbreast; other < kRowThreads; other += kFactorColumnsAbreast) {
    sums[0] += scratch.sums[0][other];
    sums[1] += scratch.sums[1][other];
  }
  const float mean_square = next_mean_square(column_means[column], sums[0], item.rows, shared, item);
  column_means[column] = mean_square;
  factors[item.factors_at + column] = column_load(sums[1], mean_square, item);
}

// A group does a matrix.
TS_FUNCTION void adafactor_finish(const TS_DEVICE Stored<kFloat32>* column_means, TS_DEVICE Stored<kFloat32>* factors,
                                  TS_CONSTANT FactorsShared& shared, TS_CONSTANT FactorsItem& item,
                                  TS_GROUP ColumnScratch& scratch, u32 /*group*/, u32 thread_index) {
  TS_DEVICE Stored<kFloat32>* const own = factors + item.factors_at;
  float sums[2] = {};
  for (u32 column = thread_index * kRowRun; column < item.columns; column += kRowThreads * kRowRun) {
    const Run<kFloat32> means = read_run<kFloat32>(column_means + column, run_length(column, item.columns), 1U);
    const Run<kFloat32> loads = read_run<kFloat32>(own + column, run_length(column, item.columns), 1U);
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      sums[0] += value_at<kFloat32>(means, k);
      sums[1] += value_at<kFloat32>(loads, k);
    }
  }
  TS_UNROLL
  for (int kind = 0; kind < 2; ++kind) scratch.sums[kind][thread_index] = reduce_sum<kSimdWidth>(sums[kind]);
  group_barrier();
  TS_UNROLL
  for (int kind = 0; kind < 2; ++kind) {
    sums[kind] = 0.0F;
    for (u32 other = 0; other < kRowThreads; other += u32(kSimdWidth)) sums[kind] += scratch.sums[kind][other];
  }
  const float common = common_factor(sums[0], sums[1], shared, item);
  for (u32 column = thread_index * kRowRun; column < item.columns; column += kRowThreads * kRowRun) {
    const u32 count = run_length(column, item.columns);
    const Run<kFloat32> means = read_run<kFloat32>(column_means + column, count, 1U);
    float values[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      values[k] = u32(k) < count ? column_factor(value_at<kFloat32>(means, k), common) : 0.0F;
    }
    write_run<kFloat32>(own + column, count, 1U, run_of<kFloat32>(values));
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
