// output = softmax(scores) value, with a running peak and total for each query, so that no score outlives its step.
//
// Decoding has too few queries to fill a GPU. There the keys are split among groups, each writes the fp32 output and
// the statistics of its split as if that were another batch, and attention_merge.h joins them.
#pragma once

#include "gpu/kernels/attention_scores.h"
#include "gpu/kernels/attention_sinks.h"
#include "gpu/kernels/attention_team.h"

namespace tinsmith {
namespace TS_LANES {

struct Softmax {
  float peak[2];
  float total[2];  // of this lane's columns
};

// Turns the scores into weights against the new peak, and fades what was summed against the old one.
template <class Shape>
TS_FUNCTION void weigh(TS_THREAD Softmax& softmax, TS_THREAD Result<Shape>& mixed,
                       TS_THREAD Sums<Shape::kStep>& scores) {
  float peak[2] = {softmax.peak[0], softmax.peak[1]};
  float fade[2];
  TS_UNROLL
  for (int element = 0; element < Shape::kStep / 2; ++element) {
    peak[row_of(element)] = maximum(peak[row_of(element)], at(scores, element));
  }
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    peak[row] = row_maximum(peak[row]);
    fade[row] = power_of_two(softmax.peak[row] - peak[row]);
    softmax.peak[row] = peak[row];
    softmax.total[row] *= fade[row];
  }
  TS_UNROLL
  for (int element = 0; element < Shape::kStep / 2; ++element) {
    at(scores, element) = power_of_two(at(scores, element) - peak[row_of(element)]);
    softmax.total[row_of(element)] += at(scores, element);
  }
  TS_UNROLL
  for (int element = 0; element < Shape::kFolds * Shape::kPart / 2; ++element)
    at(mixed, element) *= fade[row_of(element)];
}

template <class Shape, int OutputType>
TS_FUNCTION void attention_forward(const TS_DEVICE typename Shape::Element* query,
                                   const TS_DEVICE typename Shape::Element* key,
                                   const TS_DEVICE typename Shape::Element* value, const TS_DEVICE u8* bias,
                                   const TS_DEVICE u8* key_mask, const TS_DEVICE int* segments,
                                   const TS_DEVICE float* sinks, TS_DEVICE Stored<OutputType>* output,
                                   TS_DEVICE float* statistics, TS_CONSTANT AttentionShared& shared,
                                   TS_CONSTANT AttentionItem& item, TS_GROUP AttentionScratch<Shape>& scratch,
                                   u32 group, u32 thread_index) {
  const Masks masks = {bias, key_mask, segments};
  const Stream<Shape> stream = {{key, value}, statistics, masks};
  const Walk walk = plan_walk(masks, shared, item, scratch, group, thread_index);
  Cursor cursor = first_tile(stream, walk, shared, scratch);
  Member<Shape> member = {};
  take_own(member.own[0], query, shared.query, shared.width, walk);

  Softmax softmax = {{kLeastPeak, kLeastPeak}, {0.0F, 0.0F}};
  for (; has_tile<Shape>(cursor, walk); cursor = next_tile<Shape>(cursor, walk)) {
    await_tile(stream, cursor, 0, walk, shared, scratch);
    TS_ROLLED
    for (int row = 0; row < Shape::kTile; row += Shape::kStep) {
      if (!sees_step<Shape>(walk, cursor.start + row)) continue;
      Step<Shape> step = step_products(member, stream, cursor, row, walk, shared, scratch);
      Sums<Shape::kStep> no_slopes = {};
      make_scores<Shape>(step.of[0], no_slopes, masks, cursor.head, cursor.start + row, walk, shared);
      weigh<Shape>(softmax, member.results[0], step.of[0]);
      add_step(member, step, stream, cursor, row, walk, shared, scratch);
    }
  }

  const int batch = walk.split * shared.batch + walk.batch;
  const int column = walk.first_column + lane_column(walk.lane);
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    const float total = row_sum(softmax.total[row]);
    const bool empty = as_bits(total) == 0U;
    const Ending ending = end_softmax(softmax.peak[row], total, sinks, walk.head[row], shared);
    TS_UNROLL
    for (int element = 0; element < Shape::kFolds * Shape::kPart / 2; ++element) {
      if (empty && row_of(element) == row) at(member.results[0], element) = 0.0F;
    }
    store_row<Shape, OutputType>(output + row_offset(shared.output, batch, walk.head[row], walk.position[row]) + column,
                                 member.results[0], row, ending.factor,
                                 walk.stored[row] ? shared.value_width - walk.first_column : 0);
    if (walk.stored[row] && column == 0) {
      const u64 index = 2 * query_index(shared, batch, walk.head[row], walk.position[row]);
      statistics[index] = ending.peak;
      statistics[index + 1] = ending.log_total;
    }
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
