// A root-mean-square normalisation and its backward pass.
//
// 1 to 256 threads hold a row in their registers, so the row is read once. In the backward pass a group works through a
// band of rows, and each thread sums the weight's gradient for its own columns. A row too wide for that is shared among
// groups, each of which reads all of it and writes one tile.
#pragma once

#include "gpu/kernels/runs.h"
// This is written over the lanes above.
#include "core/rms_norm.h"

namespace tinsmith {
namespace TS_LANES {

struct RmsNormScratch {
  NormSums sums[kRowThreads / u32(kSimdWidth)];
};

struct RmsNormBackwardScratch {
  RmsNormScratch rows[2];  // taken in turn, so that one barrier for each row is enough
  float weight_sums[kRowThreads * kRowRun];
};

struct NormPlace {
  u64 band;
  u32 tile;
  u32 row;   // among those that the group does at once
  u32 rank;  // among the row's threads
};

TS_FUNCTION NormPlace norm_place(TS_CONSTANT RmsNormItem& item, u32 group, u32 thread_index) {
  const NormPlace place = {item.bands.first + group / item.tiles, group % item.tiles, thread_index / item.row_threads,
                           thread_index & (item.row_threads - 1U)};
  return place;
}

TS_FUNCTION u32 norm_column(TS_CONSTANT RmsNormItem& item, NormPlace place, u32 tile, int run) {
  return ((tile * u32(kNormRuns) + u32(run)) * item.row_threads + place.rank) * kRowRun;
}

// Every thread of the group calls this together, and gets the sums of its own row.
template <bool Backward>
TS_FUNCTION NormSums sum_over_row(NormSums sums, u32 row_threads, TS_GROUP NormSums* partials, u32 thread_index) {
  for (u32 distance = 1; distance < row_threads && distance < u32(kSimdWidth); distance *= 2U) {
    sums.squares += as_float(exchange(as_bits(sums.squares), int(distance)));
    if (Backward) sums.products += as_float(exchange(as_bits(sums.products), int(distance)));
  }
  if (row_threads <= u32(kSimdWidth)) return sums;
  if (thread_index % u32(kSimdWidth) == 0U) {
    partials[thread_index / u32(kSimdWidth)].squares = sums.squares;
    partials[thread_index / u32(kSimdWidth)].products = sums.products;
  }
  group_barrier();
  const u32 first = (thread_index & ~(row_threads - 1U)) / u32(kSimdWidth);
  NormSums total = {0.0F, 0.0F};
  for (u32 other = first; other < first + row_threads / u32(kSimdWidth); ++other) {
    total.squares += partials[other].squares;
    total.products += partials[other].products;
  }
  return total;
}

template <int Type, int WeightType, bool Backward>
TS_FUNCTION NormSums with_run(NormSums sums, Run<Type> input, Run<Type> gradient, Run<WeightType> weight,
                              float offset) {
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) {
    const float pulled = Backward ? value_at<Type>(gradient, k) * (value_at<WeightType>(weight, k) + offset) : 0.0F;
    sums = with_element(sums, value_at<Type>(input, k), pulled);
  }
  return sums;
}

// `width` is 0 for a thread without a row. `weight_sums` has kNormRuns x kRun elements.
template <int Type, int WeightType, bool Backward>
TS_FUNCTION void normalise_row(const TS_DEVICE Stored<Type>* input_row, const TS_DEVICE Stored<Type>* gradient_row,
                               const TS_DEVICE Stored<WeightType>* weights, TS_DEVICE Stored<Type>* output_row,
                               TS_THREAD float* weight_sums, u32 width, NormPlace place,
                               TS_CONSTANT RmsNormShared& shared, TS_CONSTANT RmsNormItem& item,
                               TS_GROUP NormSums* partials, u32 thread_index) {
  const u32 wide = item.bands.wide;
  Run<Type> inputs[kNormRuns];
  Run<Type> gradients[kNormRuns];
  NormSums sums = {0.0F, 0.0F};
  // Its own tile comes last, and so stays in the registers.
  TS_ROLLED
  for (u32 tile = place.tile, left = item.tiles; left > 0U; --left) {
    tile = tile + 1U < item.tiles ? tile + 1U : 0U;
    TS_UNROLL
    for (int run = 0; run < kNormRuns; ++run) {
      const u32 column = norm_column(item, place, tile, run);
      inputs[run] = read_run<Type>(input_row + column, run_length(column, width), wide);
      gradients[run] = read_run<Type>(gradient_row + column, Backward ? run_length(column, width) : 0U, wide);
    }
    TS_UNROLL
    for (int run = 0; run < kNormRuns; ++run) {
      const u32 column = norm_column(item, place, tile, run);
      const Run<WeightType> weight =
          read_run<WeightType>(weights + column, Backward ? run_length(column, width) : 0U, wide);
      sums = with_run<Type, WeightType, Backward>(sums, inputs[run], gradients[run], weight, shared.offset);
    }
  }
  const NormScales scales = norm_scales(sum_over_row<Backward>(sums, item.row_threads, partials, thread_index), shared);

  TS_UNROLL
  for (int run = 0; run < kNormRuns; ++run) {
    const u32 column = norm_column(item, place, place.tile, run);
    const u32 count = run_length(column, width);
    if (count == 0U) continue;
    const Run<WeightType> weight = read_run<WeightType>(weights + column, count, wide);
    float outputs[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      const float unit = value_at<Type>(inputs[run], k) * scales.inverse;
      const float gain = value_at<WeightType>(weight, k) + shared.offset;
      const float gradient = value_at<Type>(gradients[run], k);
      outputs[k] = Backward ? norm_gradient(unit, gradient * gain, scales) : unit * gain;
      if (Backward) weight_sums[run * kRun + k] = fused(gradient, unit, weight_sums[run * kRun + k]);
    }
    write_run<Type>(output_row + column, count, wide, run_of<Type>(outputs));
  }
}

template <int Type, int WeightType>
TS_FUNCTION void rms_norm(const TS_DEVICE Stored<Type>* inputs, const TS_DEVICE Stored<WeightType>* weights,
                          TS_DEVICE Stored<Type>* outputs, TS_CONSTANT RmsNormShared& shared,
                          TS_CONSTANT RmsNormItem& item, TS_GROUP RmsNormScratch& scratch, u32 group,
                          u32 thread_index) {
  const NormPlace place = norm_place(item, group, thread_index);
  const u64 row = place.band * shared.band_rows + place.row;
  const TS_DEVICE Stored<Type>* input_row = inputs + row * shared.input_stride;
  float unused = 0.0F;
  normalise_row<Type, WeightType, false>(input_row, input_row, weights, outputs + row * shared.width, &unused,
                                         row < shared.rows ? shared.width : 0U, place, shared, item, scratch.sums,
                                         thread_index);
}

// Adds up the rows' sums for one run of each thread, which together are neighbouring columns.
TS_FUNCTION void write_weight_sums(TS_DEVICE float* band_sums, u32 first_column, const TS_THREAD float* weight_sums,
                                   u32 row_threads, u32 width, TS_GROUP float* partials, u32 thread_index) {
  TS_UNROLL
  for (int k = 0; k < kRun; ++k) partials[thread_index * kRowRun + u32(k)] = weight_sums[k];
  group_barrier();
  for (u32 column = thread_index; column < row_threads * kRowRun && first_column + column < width;
       column += kRowThreads) {
    float sum = 0.0F;
    for (u32 index = column; index < kRowThreads * kRowRun; index += row_threads * kRowRun) sum += partials[index];
    band_sums[first_column + column] = sum;
  }
  group_barrier();
}

template <int Type, int WeightType>
TS_FUNCTION void rms_norm_backward(const TS_DEVICE Stored<Type>* inputs, const TS_DEVICE Stored<WeightType>* weights,
                                   const TS_DEVICE Stored<Type>* grad_output, TS_DEVICE Stored<Type>* outputs,
                                   TS_DEVICE float* band_sums, TS_CONSTANT RmsNormShared& shared,
                                   TS_CONSTANT RmsNormItem& item, TS_GROUP RmsNormBackwardScratch& scratch, u32 group,
                                   u32 thread_index) {
  const NormPlace place = norm_place(item, group, thread_index);
  float weight_sums[kNormRuns * kRun];
  TS_UNROLL
  for (int k = 0; k < kNormRuns * kRun; ++k) weight_sums[k] = 0.0F;
  const u32 rows_at_once = kRowThreads / item.row_threads;
  const u64 first = place.band * shared.band_rows;
  const u64 end = first + shared.band_rows < shared.rows ? first + shared.band_rows : shared.rows;
  TS_ROLLED
  for (u32 turn = 0; turn * rows_at_once < shared.band_rows; ++turn) {
    const u64 row = first + turn * rows_at_once + place.row;
    normalise_row<Type, WeightType, true>(inputs + row * shared.input_stride,
                                          grad_output + row * shared.gradient_stride, weights,
                                          outputs + row * shared.width, weight_sums, row < end ? shared.width : 0U,
                                          place, shared, item, scratch.rows[turn % 2U].sums, thread_index);
  }
  if (shared.sums_wanted == 0U) return;
  TS_UNROLL
  for (int run = 0; run < kNormRuns; ++run) {
    write_weight_sums(band_sums + place.band * shared.width,
                      norm_column(item, place, place.tile, run) - place.rank * kRowRun, weight_sums + run * kRun,
                      item.row_threads, shared.width, scratch.weight_sums, thread_index);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
