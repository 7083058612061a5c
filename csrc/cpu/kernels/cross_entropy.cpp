// The cross-entropy of a range of rows of logits, and its gradient in their place.
#include "cpu/kernels/rows.h"

#include "core/cross_entropy.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr int kVectors = 8;  // that share one rescaling of the sum

template <int Type, bool Capped>
float score_row(const CrossEntropyCall& call, u64 row) {
  const CrossEntropyShared shared = call.shared;  // a copy, which the stores cannot alias
  auto* const raw_logits = elements_of<Type>(call.logits) + row * shared.vocab_size;
  const u32* const biases = elements_of<kFloat32>(call.bias);
  const auto target = read<u64>(static_cast<const u64*>(call.targets) + row);
  if (target == shared.ignored) {
    if (shared.backward != 0) std::memset(raw_logits, 0, shared.vocab_size * sizeof *raw_logits);
    return 0;
  }
  const auto logits_at = [&](u64 at, u64 count) TS_INLINED {
    const F32 bias = shared.biased != 0 ? read_values<kFloat32>(biases + at, count) : F32{};
    return logit_of<Capped>(read_values<Type>(raw_logits + at, count), bias, shared);
  };

  Partition partition = empty_partition();
  each_stretch<kVectors>(shared.vocab_size, [&](u64 start, u64 count) TS_INLINED {
    F32 logits[kVectors];
    TS_UNROLL
    for (u64 k = 0; k < kVectors; ++k) {
      const u64 left = k * kWidth < count ? count - k * kWidth : 0;
      logits[k] = left != 0 ? logits_at(start + k * kWidth, left).value : F32{};
      if (left < kWidth) logits[k] = lane_indices() < static_cast<u32>(left) ? logits[k] : splat(kLeastLogit);
    }
    partition = with_logits<kVectors>(partition, logits);
  });
  partition = reduce_partition<kWidth>(partition);
  const bool known = target < shared.vocab_size;
  const F32 loss = known ? loss_of(logits_at(target, 1).value, partition) : as_float(splat(kQuietNanBits));

  if (shared.backward != 0) {
    const F32 grad_loss = splat(static_cast<const float*>(call.grad_losses)[row]);
    const F32 inverse_sum = 1.0F / partition.sum;
    const U32 distances = splat(known ? static_cast<u32>(target) : ~0U) - lane_indices();
    each_stretch(shared.vocab_size, [&](u64 at, u64 count) TS_INLINED {
      const F32 hit = distances == static_cast<u32>(at) ? splat(1.0F) : F32{};
      write_values<Type>(raw_logits + at, count,
                         logit_gradient(logits_at(at, count), hit, partition.greatest, inverse_sum, grad_loss));
    });
  }
  return loss[0];
}

}  // namespace

template <>
void cpu_kernel(const CrossEntropyCall& call, u64 begin, u64 end) {
  with_type(call.logits.type, [&]<int Type>() {
    for (u64 row = begin; row < end; ++row) {
      static_cast<float*>(call.losses)[row] =
          call.shared.cap > 0 ? score_row<Type, true>(call, row) : score_row<Type, false>(call, row);
    }
  });
}

}  // namespace tinsmith::TS_LANES
