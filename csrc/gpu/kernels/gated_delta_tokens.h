// The stages of the gated delta rule around its scans.
#pragma once

#include "gpu/kernels/stretches.h"
// This is written over the stretches above.
#include "core/gated_delta_tokens.h"

namespace tinsmith {
namespace TS_LANES {

// A SIMD group does a token of one key head.
template <int Type>
TS_FUNCTION void gated_delta_tokens(const TS_DEVICE Stored<Type>* query, const TS_DEVICE Stored<Type>* key,
                                    const TS_DEVICE Stored<Type>* value, const TS_DEVICE u32* g,
                                    const TS_DEVICE u32* beta, const TS_DEVICE int* segments,
                                    const TS_DEVICE Stored<Type>* grad_output, TS_DEVICE u32* workspace,
                                    TS_DEVICE Stored<Type>* output, TS_DEVICE Stored<Type>* grad_query,
                                    TS_DEVICE Stored<Type>* grad_key, TS_DEVICE u32* grad_beta,
                                    TS_CONSTANT GatedDeltaShared& shared, TS_CONSTANT RowSlice& slice, u32 group,
                                    u32 thread_index) {
  const DeltaTensors<Type> tensors = {query,       key,       value,  g,          beta,     segments,
                                      grad_output, workspace, output, grad_query, grad_key, grad_beta};
  const StretchPlace place = stretch_place(slice, group, thread_index);
  if (place.wanted) move_token(tensors, shared, place.item, place.lane);
}

TS_CONSTEXPR u32 kDecayRun = 16;  // tokens that one thread sums, and elements of a state that it reads at once

struct DecayScratch {
  float products[kStretchItems];
  float gradients[kDeltaSpan];  // at first the slopes, and then their sums to the end of the run
  float decays[kDeltaSpan];     // then zero where any is, to the end of the run
};

// A group does the span of one head. `state` and `grad_state` are those at the span's end.
TS_FUNCTION void gated_delta_decays(const TS_DEVICE u32* workspace, const TS_DEVICE u32* state,
                                    const TS_DEVICE u32* grad_state, TS_DEVICE u32* grad_g,
                                    TS_CONSTANT GatedDeltaShared& shared, TS_CONSTANT RowSlice& slice,
                                    TS_GROUP DecayScratch& scratch, u32 group, u32 thread_index) {
  const u64 head = slice.first + group;
  const u32 size = shared.sources[1].present != 0U ? shared.key_width * shared.value_width : 0U;
  float product = 0.0F;
  const TS_DEVICE u32* states = state + shared.targets[0].offset + head * size;
  const TS_DEVICE u32* grad_states = grad_state + shared.sources[1].offset + head * size;
  for (u32 first = thread_index; first < size; first += kDecayRun * kRowThreads) {
    u32 read[kDecayRun][2];
    TS_UNROLL
    for (u32 k = 0U; k < kDecayRun; ++k) {
      const u32 at = first + k * kRowThreads;
      read[k][0] = at < size ? states[at] : 0U;
      read[k][1] = at < size ? grad_states[at] : 0U;
    }
    TS_UNROLL
    for (u32 k = 0U; k < kDecayRun; ++k) product = fused(as_float(read[k][0]), as_float(read[k][1]), product);
  }
  product = stretch_sum(product);
  if (thread_index % kStretchLanes == 0U) scratch.products[thread_index / kStretchLanes] = product;
  for (u32 token = thread_index; token < shared.tokens; token += kRowThreads) {
    const TS_DEVICE u32* terms = workspace + record_offset(shared, head, token);
    scratch.gradients[token] = as_float(terms[kGradSlope]);
    scratch.decays[token] = as_float(terms[kDecay]);
  }
  group_barrier();
  const u32 runs = (shared.tokens + kDecayRun - 1U) / kDecayRun;
  if (thread_index < runs) {
    float gradient = 0.0F;
    float passes = 1.0F;
    for (u32 left = kDecayRun; left > 0U; --left) {
      const u32 token = thread_index * kDecayRun + left - 1U;
      if (token >= shared.tokens) continue;
      gradient = earlier_decay_gradient(gradient, scratch.gradients[token], scratch.decays[token]);
      passes = scratch.decays[token] == 0.0F ? 0.0F : passes;
      scratch.gradients[token] = gradient;
      scratch.decays[token] = passes;
    }
  }
  group_barrier();
  float last = 0.0F;
  for (u32 part = 0U; part < kStretchItems; ++part) last += scratch.products[part];
  const u64 first = head / shared.heads * shared.length + shared.first_token;
  for (u32 token = thread_index; token < shared.tokens; token += kRowThreads) {
    float gradient = last;
    for (u32 left = runs; left > token / kDecayRun; --left) {
      const u32 start = (left - 1U) * kDecayRun;
      const u32 at = start > token ? start : token;
      gradient = (scratch.decays[at] == 0.0F ? 0.0F : gradient) + scratch.gradients[at];
    }
    grad_g[(first + token) * shared.heads + head % shared.heads] = as_bits(gradient);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
