// One stage of the gated delta rule, over a range of its items. In a scan the lanes lie across the own columns, so that
// nothing is summed between lanes, and the own part of the state stays in the first cache.
#include "cpu/kernels/stretches.h"

#include "core/gated_delta_tokens.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr u32 kVectors = kDeltaCpuColumns / kStretchLanes;

u32* words(void* handle) { return static_cast<u32*>(handle); }

template <class Scan>
void scan_token(F32 (*state)[kVectors], u32 crossed, DeltaRecord record, u32 column, bool backward) {
  const auto element = [&](u32 vector, u32 at)
                           TS_INLINED { return read_shared(record.terms + vector_offset(record.width, vector) + at); };
  DeltaPair read[kVectors] = {};
  for (u32 at = 0; at < crossed; ++at) {
    const DeltaPair with = {element(Scan::kReverse ? Scan::kZ : Scan::kX, at), element(Scan::kY, at)};
    TS_UNROLL
    for (u32 own = 0; own < kVectors; ++own) {
      read[own].first = fused(state[at][own], with.first, read[own].first);
      if (!Scan::kReverse) read[own].second = fused(state[at][own], with.second, read[own].second);
    }
  }

  const DeltaTerms terms = {read_shared(record.terms + kDecay), read_shared(record.terms + kBeta),
                            read_shared(record.terms + kOverlap)};
  DeltaPair factors[kVectors];
  TS_UNROLL
  for (u32 own = 0; own < kVectors; ++own) {
    const u32 at = column + own * kStretchLanes;
    const DeltaPair inputs = {read_vector(record, Scan::kInput, at), read_vector(record, Scan::kSecondInput, at)};
    const DeltaStep step = delta_step<Scan>(read[own], inputs, terms, backward);
    factors[own] = step.factors;
    write_vector(record, Scan::kResult, at, step.results.first);
    if (Scan::kResults == 2) write_vector(record, Scan::kSecondResult, at, step.results.second);
  }

  for (u32 at = 0; at < crossed; ++at) {
    const DeltaPair added = {element(Scan::kReverse ? Scan::kX : Scan::kZ, at), element(Scan::kY, at)};
    TS_UNROLL
    for (u32 own = 0; own < kVectors; ++own) {
      const F32 updated = fused(factors[own].first, added.first, terms.decay * state[at][own]);
      state[at][own] = Scan::kReverse ? fused(factors[own].second, added.second, updated) : updated;
    }
  }
}

template <class Scan>
void scan(const GatedDeltaCall& call, u64 head, u32 column) {
  const GatedDeltaShared shared = call.shared;  // a copy, which the stores cannot alias
  const u32 crossed = Scan::kByKeys ? shared.value_width : shared.key_width;
  const u32 owned = Scan::kByKeys ? shared.key_width : shared.value_width;
  const u32 stride = Scan::kByKeys ? shared.value_width : 1;
  const auto each_stretch_of_state = [&](const StatePlace& place, const auto& work) TS_INLINED {
    for (u32 at = 0; at < crossed; ++at) {
      for (u32 own = 0; own < kVectors; ++own) {
        const u32 first = column + own * kStretchLanes;
        const u64 inside = Scan::kByKeys ? u64{first} * stride + at : u64{at} * owned + first;
        work(at, own, place.offset + head * crossed * owned + inside, place.present != 0 ? left_of(owned, first) : 0);
      }
    }
  };

  F32 state[kDeltaWidest][kVectors];
  each_stretch_of_state(shared.sources[Scan::kReverse], [&](u32 at, u32 own, u64 offset, u32 count) {
    state[at][own] = read_stretch<kFloat32>(words(call.sources[Scan::kReverse]) + offset, count, 0, stride);
  });
  for (u32 step = 0; step < shared.tokens; ++step) {
    const u64 offset = record_offset(shared, head, Scan::kReverse ? shared.tokens - 1 - step : step);
    scan_token<Scan>(state, crossed, {words(call.workspace) + offset, shared.width, 0}, column, shared.backward != 0);
  }
  if (Scan::kByKeys) return;
  each_stretch_of_state(shared.targets[Scan::kReverse], [&](u32 at, u32 own, u64 offset, u32 count) {
    write_stretch<kFloat32>(words(call.targets[Scan::kReverse]) + offset, count, 0, state[at][own]);
  });
}

template <bool ByKeys>
void scan_item(const GatedDeltaCall& call, u64 item) {
  const u64 parts = call.shared.width / kDeltaCpuColumns;
  const u64 heads = u64{call.shared.rows} * call.shared.heads;
  const auto column = static_cast<u32>(item % parts) * kDeltaCpuColumns;
  if (item / parts < heads) {
    scan<DeltaScan<ByKeys, false>>(call, item / parts, column);
  } else {
    scan<DeltaScan<ByKeys, true>>(call, item / parts - heads, column);
  }
}

void sum_decays(const GatedDeltaCall& call, u64 head) {
  const GatedDeltaShared& shared = call.shared;
  const u32 size = shared.key_width * shared.value_width;
  F32 products{};
  for (u32 at = 0; at < size && shared.sources[1].present != 0; at += kStretchLanes) {
    const u64 inside = head * size + at;
    const F32 state = read_stretch<kFloat32>(words(call.targets[0]) + shared.targets[0].offset + inside, size - at, 0);
    const F32 grad = read_stretch<kFloat32>(words(call.sources[1]) + shared.sources[1].offset + inside, size - at, 0);
    products = fused(state, grad, products);
  }
  float gradient = stretch_sum(products)[0];
  const u64 first = head / shared.heads * shared.length + shared.first_token;
  for (u32 token = shared.tokens; token-- > 0;) {
    const u32* const terms = words(call.workspace) + record_offset(shared, head, token);
    gradient = earlier_decay_gradient(gradient, read<float>(terms + kGradSlope), read<float>(terms + kDecay));
    write(words(call.grad_g) + (first + token) * shared.heads + head % shared.heads, gradient);
  }
}

template <int Type>
void move_tokens(const GatedDeltaCall& call, u64 begin, u64 end) {
  const GatedDeltaShared shared = call.shared;
  const auto typed = [](void* handle) { return static_cast<Stored<Type>*>(handle); };
  const DeltaTensors<Type> tensors{.query = typed(call.query),
                                   .key = typed(call.key),
                                   .value = typed(call.value),
                                   .g = words(call.g),
                                   .beta = words(call.beta),
                                   .segments = static_cast<int*>(call.segments),
                                   .grad_output = typed(call.grad_output),
                                   .workspace = words(call.workspace),
                                   .output = typed(call.output),
                                   .grad_query = typed(call.grad_query),
                                   .grad_key = typed(call.grad_key),
                                   .grad_beta = words(call.grad_beta)};
  for (u64 item = begin; item < end; ++item) move_token(tensors, shared, item, 0);
}

}  // namespace

template <>
void cpu_kernel(const GatedDeltaCall& call, u64 begin, u64 end) {
  const u32 stage = call.shared.stage;
  if (stage == kGatherTokens || stage == kScatterTokens) {
    with_type(call.type, [&]<int Type>() { move_tokens<Type>(call, begin, end); });
    return;
  }
  const auto work = stage == kScanValues ? scan_item<false> : stage == kScanKeys ? scan_item<true> : sum_decays;
  for (u64 item = begin; item < end; ++item) work(call, item);
}

}  // namespace tinsmith::TS_LANES
