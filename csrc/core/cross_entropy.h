// loss = log(sum(exp(z))) - z[target], where z = cap tanh(scale (raw + bias) / cap).
//
// One pass finds the greatest logit and the sum together; a second turns each logit into its gradient.
#pragma once

#include "core/rows.h"

namespace tinsmith {

// Targets are int64, read as unsigned: a negative one is then outside the vocabulary.
struct CrossEntropyShared {
  u64 ignored;
  u32 vocab_size;
  u32 biased;
  u32 backward;
  float scale;
  float cap;  // 0 for none
  float inverse_cap;
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/exponential.h"

namespace tinsmith {
namespace TS_LANES {

// Finite, so that a logit of minus infinity, which bans a token, can be taken from it.
TS_CONSTEXPR float kLeastLogit = -3e38F;
TS_CONSTEXPR u32 kQuietNanBits = 0x7fc00000U;

struct Logit {
  F32 value;
  F32 slope;  // of the cap
};

template <bool Capped>
TS_FUNCTION Logit logit_of(F32 raw, F32 bias, TS_CONSTANT CrossEntropyShared& shared) {
  Logit logit = {(raw + bias) * shared.scale, splat(1.0F)};
  if (Capped) {
    const F32 share = hyperbolic_tangent(logit.value * shared.inverse_cap);
    logit.value = share * shared.cap;
    logit.slope = fused(-share, share, splat(1.0F));
  }
  return logit;
}

// sum(exp(z)) = sum exp(greatest).
struct Partition {
  F32 greatest;
  F32 sum;
};

TS_FUNCTION Partition empty_partition() {
  const Partition partition = {splat(kLeastLogit), splat(0.0F)};
  return partition;
}

TS_FUNCTION Partition raised_to(Partition partition, F32 logit) {
  const F32 greatest = maximum(partition.greatest, logit);
  const Partition result = {greatest, partition.sum * exponential(partition.greatest - greatest)};
  return result;
}

template <int Count>
TS_FUNCTION Partition with_logits(Partition partition, const TS_THREAD F32* logits) {
  F32 greatest = logits[0];
  TS_UNROLL
  for (int k = 1; k < Count; ++k) greatest = maximum(greatest, logits[k]);
  partition = raised_to(partition, greatest);
  // Summed apart, or terms far below the running sum would each be rounded away.
  F32 sum = splat(0.0F);
  TS_UNROLL
  for (int k = 0; k < Count; ++k) sum += exponential(logits[k] - partition.greatest);
  partition.sum += sum;
  return partition;
}

TS_FUNCTION Partition merged(Partition left, Partition right) {
  Partition partition = raised_to(left, right.greatest);
  partition.sum += raised_to(right, left.greatest).sum;
  return partition;
}

// Every lane gets the result.
template <int Lanes>
TS_FUNCTION Partition reduce_partition(Partition partition) {
  TS_UNROLL
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    const Partition other = {as_float(exchange(as_bits(partition.greatest), distance)),
                             as_float(exchange(as_bits(partition.sum), distance))};
    partition = merged(partition, other);
  }
  return partition;
}

TS_FUNCTION F32 loss_of(F32 target_logit, Partition partition) {
  return (partition.greatest - target_logit) + logarithm(partition.sum);
}

// `hit` is 1 for the target and otherwise 0.
TS_FUNCTION F32 logit_gradient(Logit logit, F32 hit, F32 greatest, F32 inverse_sum, F32 grad_loss) {
  return fused(exponential(logit.value - greatest), inverse_sum, -hit) * logit.slope * grad_loss;
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include "core/operand.h"

namespace tinsmith {

// All tensors are contiguous. `backward` overwrites each row of logits with the gradient of its loss with respect to
// the scaled logits, times the row's grad_losses. A target outside the vocabulary, unless ignored, has a NaN loss.
struct CrossEntropyCall {
  Operand logits{};  // [rows, vocab_size]
  Operand bias{};    // fp32 [vocab_size]; may be absent
  void* targets = nullptr;
  void* grad_losses = nullptr;  // fp32, like the losses
  void* losses = nullptr;
  u64 rows = 0;
  CrossEntropyShared shared{};

  // An item is a row.
  [[nodiscard]] Work work() const { return {"cross_entropy", rows, shared.vocab_size}; }
};

inline void set_logit_options(CrossEntropyShared& shared, double scale, double cap) {
  shared.scale = static_cast<float>(scale);
  shared.cap = static_cast<float>(cap);
  shared.inverse_cap = cap > 0 ? static_cast<float>(1 / cap) : 0.0F;
}

}  // namespace tinsmith
#endif  // TS_HOST
