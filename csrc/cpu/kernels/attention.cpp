// Attention with an online softmax, in fp32. With P the softmax's weights and dO the output's gradient:
//
//   O = P V      dS = P (dO V^T - rowsum(dO O)) slope      dQ = scale dS K      dK = scale dS^T Q      dV = P^T dO
#include "cpu/kernels/attention_walk.h"

#include "core/reduce.h"

namespace tinsmith::TS_LANES {
namespace {

using cpu::AttentionScratch;
using cpu::AttentionWork;

// For each row of a tile.
struct Softmax {
  float peaks[kTileRows];
  float totals[kTileRows];  // in the backward pass, their logarithms
};

// Turns products into weights, and lets what was summed under a lower peak fade.
void weigh(const Walk& walk, AttentionScratch& scratch, int first, u64 count, Softmax& softmax) {
  for (u64 row = 0; row < kTileRows; row += kWidth) {
    const F32 earlier = read<F32>(softmax.peaks + row);
    F32 peak = earlier;
    for (u64 key = 0; key < count; ++key) {
      float* const place = scratch.scores + key * kTileRows + row;
      const F32 score = walk.score(read<F32>(place), first + static_cast<int>(key), row).value;
      write(place, score);
      peak = maximum(peak, score);
    }
    F32 total{};
    for (u64 key = 0; key < count; ++key) {
      float* const place = scratch.scores + key * kTileRows + row;
      const F32 weight = power_of_two(read<F32>(place) - peak);
      write(place, weight);
      total += weight;
    }
    const F32 fade = power_of_two(earlier - peak);
    write(softmax.peaks + row, peak);
    write(softmax.totals + row, fused(read<F32>(softmax.totals + row), fade, total));
    for (u64 channel = 0; channel < walk.value_width(); ++channel) {
      float* const place = scratch.total + channel * kTileRows + row;
      write(place, read<F32>(place) * fade);
    }
  }
}

// Reads the statistics and dO, and returns rowsum(dO O) in `expected`. A row that sees no key becomes zeros.
Softmax read_grad_output(const Walk& walk, const AttentionWork& work, AttentionScratch& scratch, float* expected) {
  const AttentionShared& shared = work.call.shared;
  Softmax softmax{};
  clear(scratch.grad_output, kTileRows * walk.value_stride());
  for (u64 row = 0; row < kTileRows; ++row) {
    softmax.peaks[row] = walk.statistics(row)[0];
    softmax.totals[row] = row < walk.rows() ? walk.statistics(row)[1] : kNoKeys;
    expected[row] = 0;
    if (softmax.totals[row] >= kNoKeys) {
      softmax.peaks[row] = 0;
      clear(scratch.query + row * walk.stride(), walk.width());
      continue;
    }
    float output[cpu::kMostWidth];
    float* const grad_output = scratch.grad_output + row * walk.value_stride();
    read_row(output, work.call.output, work.call.type, walk.place(row).offset(shared.output), walk.value_width());
    read_row(grad_output, work.gradients.grad_output, work.call.type, walk.place(row).offset(shared.grad_output),
             walk.value_width());
    F32 sum{};
    for (u64 at = 0; at < walk.value_width(); at += kWidth)
      sum = fused(read<F32>(output + at), read<F32>(grad_output + at), sum);
    expected[row] = reduce_sum<kWidth>(sum)[0];
  }
  transpose(scratch.grad_output_across, scratch.grad_output, walk.value_stride(), walk.value_width());
  return softmax;
}

// Turns the scratch's scores from products into P, and its slopes from dO V^T into dS.
void softmax_backward(const Walk& walk, AttentionScratch& scratch, int first, u64 count, const Softmax& softmax,
                      const float* expected) {
  for (u64 row = 0; row < kTileRows; row += kWidth) {
    const F32 peak = read<F32>(softmax.peaks + row);
    const F32 log_total = read<F32>(softmax.totals + row);
    const F32 mean = read<F32>(expected + row);
    for (u64 key = 0; key < count; ++key) {
      const u64 at = key * kTileRows + row;
      const Score score = walk.score(read<F32>(scratch.scores + at), first + static_cast<int>(key), row);
      const F32 weight = power_of_two(score.value - peak - log_total);
      write(scratch.scores + at, weight);
      write(scratch.slopes + at, weight * (read<F32>(scratch.slopes + at) - mean) * score.slope);
    }
  }
}

// sums[key] += the sum over the tile's rows of weights[key][row] rows[row].
void add_to_keys(float* sums, u64 sum_width, const float* weights, const float* rows, u64 stride, u64 keys) {
  for (u64 column = 0; column < stride; column += kTileRows) {
    multiply<true>(sums + column, sum_width, {weights, kTileRows, 1}, rows + column, stride, keys, kTileRows);
  }
}

void attention_forward(const AttentionWork& work, u64 item, AttentionScratch& scratch) {
  Walk walk(work, item, scratch);
  walk.each_tile([&] {
    Softmax softmax{};
    for (float& peak : softmax.peaks) peak = kLeastPeak;
    clear(scratch.total, walk.value_width() * kTileRows);
    walk.each_stretch_of_keys([&](int first, u64 count) {
      weigh(walk, scratch, first, count, softmax);
      multiply<true>(scratch.total, kTileRows, {scratch.value, 1, walk.value_stride()}, scratch.scores, kTileRows,
                     walk.value_width(), count);
    });
    for (u64 row = 0; row < walk.rows(); ++row) {
      const bool empty = softmax.totals[row] == 0;
      const float sink = walk.sink(row);
      const float peak = sink > softmax.peaks[row] ? sink : softmax.peaks[row];
      const float fade = power_of_two(splat(softmax.peaks[row] - peak))[0];
      const float total = softmax.totals[row] * fade + power_of_two(splat(sink - peak))[0];
      walk.write_total(work.call.output, work.call.shared.output, row, walk.value_width(), empty ? 0 : fade / total);
      walk.statistics(row)[0] = empty ? 0 : peak;
      walk.statistics(row)[1] = empty ? kNoKeys : __builtin_log2f(total);
    }
  });
}

void attention_backward(const AttentionWork& work, u64 item, AttentionScratch& scratch) {
  float* const sums = work.sums + item * work.sum_keys * work.sum_width;
  clear(sums, work.sum_keys * work.sum_width);
  Walk walk(work, item, scratch);
  walk.each_tile([&] {
    float expected[kTileRows];
    const Softmax softmax = read_grad_output(walk, work, scratch, expected);
    clear(scratch.total, walk.width() * kTileRows);
    // The keys that fill a stretch's last block are zeros, so their P and dS are too, unless a row holds a NaN.
    walk.each_stretch_of_keys([&](int first, u64 count) {
      multiply<false>(scratch.slopes, kTileRows, {scratch.value, walk.value_stride(), 1}, scratch.grad_output_across,
                      kTileRows, count, walk.value_width());
      softmax_backward(walk, scratch, first, count, softmax, expected);
      multiply<true>(scratch.total, kTileRows, {scratch.key, 1, walk.stride()}, scratch.slopes, kTileRows, walk.width(),
                     count);
      float* const own = sums + static_cast<u64>(first) * work.sum_width;
      add_to_keys(own, work.sum_width, scratch.slopes, scratch.query, walk.stride(), count);
      add_to_keys(own + work.value_column, work.sum_width, scratch.scores, scratch.grad_output, walk.value_stride(),
                  count);
    });
    for (u64 row = 0; row < walk.rows(); ++row) {
      const float factor = softmax.totals[row] >= kNoKeys ? 0 : work.call.shared.scale;
      walk.write_total(work.gradients.grad_query, work.call.shared.grad_query, row, walk.width(), factor);
      if (work.call.shared.has_sinks == 0) continue;
      const float weight = power_of_two(splat(walk.sink(row) - softmax.peaks[row] - softmax.totals[row]))[0];
      static_cast<float*>(work.gradients.terms)[walk.query_index(row) * kTermsPerQuery + kSinkTerm] =
          -weight * expected[row];
    }
  });
}

void attention_sums(const AttentionWork& work, u64 head) {
  const AttentionShared& shared = work.call.shared;
  const auto key_heads = static_cast<u64>(shared.key_heads);
  const auto parts = static_cast<u64>(work.parts);
  const u64 part_floats = work.sum_keys * work.sum_width;
  for (u64 key = 0; key < static_cast<u64>(shared.keys); ++key) {
    float* const row = work.sums + head * parts * part_floats + key * work.sum_width;
    for (u64 at = 0; at < work.sum_width; at += kWidth) {
      F32 sum{};
      for (u64 part = 0; part < parts; ++part) sum += read<F32>(row + part * part_floats + at);
      write(row + at, at < work.value_column ? sum * shared.scale : sum);
    }
    const HeadRow place = {head / key_heads, head % key_heads, key};
    write_row(work.gradients.grad_key, work.call.type, place.offset(shared.grad_key), row,
              static_cast<u64>(shared.width));
    write_row(work.gradients.grad_value, work.call.type, place.offset(shared.grad_value), row + work.value_column,
              static_cast<u64>(shared.value_width));
  }
}

}  // namespace

template <>
void cpu_kernel(const cpu::AttentionTask& call, u64 begin, u64 end) {
  using Pass = cpu::AttentionTask::Pass;
  for (u64 item = begin; item < end; ++item) {
    if (call.pass == Pass::kForward) attention_forward(*call.work, item, *call.scratch);
    if (call.pass == Pass::kBackward) attention_backward(*call.work, item, *call.scratch);
    if (call.pass == Pass::kSums) attention_sums(*call.work, item);
  }
}

}  // namespace tinsmith::TS_LANES
