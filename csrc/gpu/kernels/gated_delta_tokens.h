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

struct DecayScratch {
  float products[kStretchItems];
  float gradients[kDeltaSpan];  // at first the slopes
  float decays[kDeltaSpan];
};

// A group does the span of one head. `state` and `grad_state` are those at the span's end.
TS_FUNCTION void gated_delta_decays(const TS_DEVICE u32* workspace, const TS_DEVICE u32* state,
                                    const TS_DEVICE u32* grad_state, TS_DEVICE u32* grad_g,
                                    TS_CONSTANT GatedDeltaShared& shared, TS_CONSTANT RowSlice& slice,
                                    TS_GROUP DecayScratch& scratch, u32 group, u32 thread_index) {
  const u64 head = slice.first + group;
  const u32 size = shared.sources[1].present != 0U ? shared.key_width * shared.value_width : 0U;
  float product = 0.0F;
  for (u32 at = thread_index; at < size; at += kRowThreads) {
    product = fused(as_float(state[shared.targets[0].offset + head * size + at]),
                    as_float(grad_state[shared.sources[1].offset + head * size + at]), product);
  }
  product = stretch_sum(product);
  if (thread_index % kStretchLanes == 0U) scratch.products[thread_index / kStretchLanes] = product;
  for (u32 token = thread_index; token < shared.tokens; token += kRowThreads) {
    const TS_DEVICE u32* terms = workspace + record_offset(shared, head, token);
    scratch.gradients[token] = as_float(terms[kGradSlope]);
    scratch.decays[token] = as_float(terms[kDecay]);
  }
  group_barrier();
  if (thread_index == 0U) {
    float gradient = 0.0F;
    for (u32 part = 0U; part < kStretchItems; ++part) gradient += scratch.products[part];
    for (u32 left = shared.tokens; left > 0U; --left) {
      gradient = earlier_decay_gradient(gradient, scratch.gradients[left - 1U], scratch.decays[left - 1U]);
      scratch.gradients[left - 1U] = gradient;
    }
  }
  group_barrier();
  const u64 first = head / shared.heads * shared.length + shared.first_token;
  for (u32 token = thread_index; token < shared.tokens; token += kRowThreads) {
    grad_g[(first + token) * shared.heads + head % shared.heads] = as_bits(scratch.gradients[token]);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
