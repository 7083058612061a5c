// The gradients of attention, from weights P that are computed again out of the forward pass's statistics:
//
//   dS = P (dO V^T - mean),  mean = rowsum(dO O),  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO
//
// A sink has no value, so its dS is -P mean. One pass owns queries and one owns keys. Both compute dS, but no sum
// crosses groups: that needs no atomics, which Metal's subset lacks for floats, and the results repeat bit for bit. The
// first leaves each query's terms for the second.
#pragma once

#include "gpu/kernels/attention_scores.h"
#include "gpu/kernels/attention_sinks.h"
#include "gpu/kernels/attention_team.h"

namespace tinsmith {
namespace TS_LANES {

struct Terms {
  float peak;
  float log_total;
  float mean;
};

// The terms of the query of each of a lane's elements: by row if it owns queries, by column if they stream.
template <class Shape>
struct StepTerms {
  Terms own[2];
  const TS_GROUP uint4* streamed;  // at the lane's first column
};

template <class Shape>
TS_FUNCTION Terms terms_of(const TS_THREAD StepTerms<Shape>& all, int element) {
  if (Shape::kOwnsKeys == 0) return all.own[row_of(element)];
  const uint4 words = all.streamed[column_of(element)];
  const Terms terms = {as_float(words.x), as_float(words.y), as_float(words.z)};
  return terms;
}

// Turns the step's two kinds of products into P and dS.
template <class Shape>
TS_FUNCTION void softmax_backward(TS_THREAD Sums<Shape::kStep>& weights, TS_THREAD Sums<Shape::kStep>& grad_scores,
                                  const TS_THREAD StepTerms<Shape>& all, Masks masks, int head, int start,
                                  const TS_THREAD Walk& walk, TS_CONSTANT AttentionShared& shared) {
  TS_UNROLL
  for (int element = 0; element < Shape::kStep / 2; ++element) at(grad_scores, element) -= terms_of(all, element).mean;
  make_scores<Shape>(weights, grad_scores, masks, head, start, walk, shared);
  TS_UNROLL
  for (int element = 0; element < Shape::kStep / 2; ++element) {
    const Terms terms = terms_of(all, element);
    at(weights, element) = power_of_two(at(weights, element) - terms.peak - terms.log_total);
    at(grad_scores, element) *= at(weights, element);
  }
}

template <class Shape>
TS_FUNCTION void take_both(TS_THREAD Member<Shape>& member, const TS_DEVICE typename Shape::Element* first,
                           TS_CONSTANT HeadStrides& first_strides, const TS_DEVICE typename Shape::Element* second,
                           TS_CONSTANT HeadStrides& second_strides, const TS_THREAD Walk& walk,
                           TS_CONSTANT AttentionShared& shared) {
  if (walk.side == 0) take_own(member.own[0], first, first_strides, shared.width, walk);
  if (walk.side == Shape::kSides - 1) {
    take_own(member.own[Shape::kHeld - 1], second, second_strides, shared.value_width, walk);
  }
}

template <class Shape>
TS_FUNCTION void sum_gradients(TS_THREAD Member<Shape>& member, TS_THREAD StepTerms<Shape>& all,
                               const TS_THREAD Stream<Shape>& stream, Cursor cursor, const TS_THREAD Walk& walk,
                               TS_CONSTANT AttentionShared& shared, TS_GROUP AttentionScratch<Shape>& scratch) {
  for (; has_tile<Shape>(cursor, walk); cursor = next_tile<Shape>(cursor, walk)) {
    await_tile(stream, cursor, 0, walk, shared, scratch);
    TS_ROLLED
    for (int row = 0; row < Shape::kTile; row += Shape::kStep) {
      if (!sees_step<Shape>(walk, cursor.start + row)) continue;
      Step<Shape> step = step_products(member, stream, cursor, row, walk, shared, scratch);
      all.streamed = &scratch.terms[cursor.stage][row + lane_column(walk.lane)];
      softmax_backward(step.of[0], step.of[1], all, stream.masks, cursor.head, cursor.start + row, walk, shared);
      add_step(member, step, stream, cursor, row, walk, shared, scratch);
    }
  }
}

template <int Type>
TS_FUNCTION float row_product(const TS_DEVICE Stored<Type>* left, const TS_DEVICE Stored<Type>* right, int width) {
  float sum = 0.0F;
  for (int column = 0; column < width; column += 8) {
    const Pair<Type> first = load_pair<Type>(left + column, true);
    const Pair<Type> second = load_pair<Type>(right + column, true);
    sum = fused(value_of<Type>(bits_in(first, 0)), value_of<Type>(bits_in(second, 0)), sum);
    sum = fused(value_of<Type>(bits_in(first, 1)), value_of<Type>(bits_in(second, 1)), sum);
  }
  return row_sum(sum);
}

template <class Shape>
TS_FUNCTION void attention_backward_queries(
    const TS_DEVICE typename Shape::Element* query, const TS_DEVICE typename Shape::Element* key,
    const TS_DEVICE typename Shape::Element* value, const TS_DEVICE u8* bias, const TS_DEVICE u8* key_mask,
    const TS_DEVICE int* segments, const TS_DEVICE float* sinks, const TS_DEVICE typename Shape::Element* grad_output,
    const TS_DEVICE typename Shape::Element* output, const TS_DEVICE float* statistics, TS_DEVICE float* terms,
    TS_DEVICE typename Shape::Element* grad_query, TS_CONSTANT AttentionShared& shared, TS_CONSTANT AttentionItem& item,
    TS_GROUP AttentionScratch<Shape>& scratch, u32 group, u32 thread_index) {
  const Masks masks = {bias, key_mask, segments};
  const Stream<Shape> stream = {{key, value}, statistics, masks};
  const Walk walk = plan_walk(masks, shared, item, scratch, group, thread_index);
  const Cursor cursor = first_tile(stream, walk, shared, scratch);
  Member<Shape> member = {};
  take_both(member, query, shared.query, grad_output, shared.grad_output, walk, shared);

  StepTerms<Shape> all = {};
  TS_UNROLL
  for (int row = 0; row < 2; ++row) {
    const u64 index = query_index(shared, walk.batch, walk.head[row], walk.position[row]);
    const float mean = row_product<Shape::kType>(grad_output + own_offset(walk, shared.grad_output, row),
                                                 output + own_offset(walk, shared.output, row),
                                                 walk.stored[row] ? shared.value_width : 0);
    const Terms own = {statistics[2 * index], statistics[2 * index + 1], mean};
    all.own[row] = own;
    if (walk.stored[row] && walk.first_column + lane_column(walk.lane) == 0) {
      const bool has_sink = shared.has_sinks != 0 && as_bits(own.log_total) != as_bits(kNoKeys);
      const float grad_sink =
          has_sink ? -mean * power_of_two(sink_score(sinks, walk.head[row]) - own.peak - own.log_total) : 0.0F;
      const uint4 words = {as_bits(own.peak), as_bits(own.log_total), as_bits(own.mean), as_bits(grad_sink)};
      reinterpret_cast<TS_DEVICE uint4*>(terms)[index] = words;
    }
  }

  sum_gradients(member, all, stream, cursor, walk, shared, scratch);
  store_own<Shape>(grad_query, shared.grad_query, shared.width, member.results[0], shared.scale, walk, shared);
}

template <class Shape>
TS_FUNCTION void attention_backward_keys(const TS_DEVICE typename Shape::Element* query,
                                         const TS_DEVICE typename Shape::Element* key,
                                         const TS_DEVICE typename Shape::Element* value, const TS_DEVICE u8* bias,
                                         const TS_DEVICE u8* key_mask, const TS_DEVICE int* segments,
                                         const TS_DEVICE typename Shape::Element* grad_output,
                                         const TS_DEVICE float* terms, TS_DEVICE typename Shape::Element* grad_key,
                                         TS_DEVICE typename Shape::Element* grad_value,
                                         TS_CONSTANT AttentionShared& shared, TS_CONSTANT AttentionItem& item,
                                         TS_GROUP AttentionScratch<Shape>& scratch, u32 group, u32 thread_index) {
  const Masks masks = {bias, key_mask, segments};
  const Stream<Shape> stream = {{query, grad_output}, terms, masks};
  const Walk walk = plan_walk(masks, shared, item, scratch, group, thread_index);
  const Cursor cursor = first_tile(stream, walk, shared, scratch);
  Member<Shape> member = {};
  take_both(member, key, shared.key, value, shared.value, walk, shared);

  StepTerms<Shape> all = {};
  sum_gradients(member, all, stream, cursor, walk, shared, scratch);
  if (walk.side == 0) {
    store_own<Shape>(grad_value, shared.grad_value, shared.value_width, member.results[0], 1.0F, walk, shared);
  }
  if (walk.side == Shape::kSides - 1) {
    store_own<Shape>(grad_key, shared.grad_key, shared.width, member.results[Shape::kHeld - 1], shared.scale, walk,
                     shared);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
