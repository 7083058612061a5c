// The cross-entropy of one row of logits, and its gradient in their place, by one group.
#pragma once

#include "gpu/kernels/runs.h"
// This is written over the lanes above.
#include "core/cross_entropy.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR u32 kLogitTile = kRowThreads * kRowRun;

struct CrossEntropyScratch {
  Partition partitions[kRowThreads / u32(kSimdWidth)];
};

TS_FUNCTION Partition group_partition(Partition partition, TS_GROUP CrossEntropyScratch& scratch, u32 thread_index) {
  partition = reduce_partition<kSimdWidth>(partition);
  if (thread_index % u32(kSimdWidth) == 0U) {
    scratch.partitions[thread_index / u32(kSimdWidth)].greatest = partition.greatest;
    scratch.partitions[thread_index / u32(kSimdWidth)].sum = partition.sum;
  }
  group_barrier();
  Partition total = empty_partition();
  for (u32 index = 0; index < kRowThreads / u32(kSimdWidth); ++index) {
    const Partition other = {scratch.partitions[index].greatest, scratch.partitions[index].sum};
    total = merged(total, other);
  }
  return total;
}

template <int Type, bool Capped>
TS_FUNCTION void score_row(TS_DEVICE Stored<Type>* raw_logits, const TS_DEVICE Stored<kFloat32>* biases, u64 target,
                           float grad_loss, TS_DEVICE float* loss, TS_CONSTANT CrossEntropyShared& shared, u32 wide,
                           TS_GROUP CrossEntropyScratch& scratch, u32 thread_index) {
  Partition partition = empty_partition();
  for (u32 column = thread_index * kRowRun; column < shared.vocab_size; column += kLogitTile) {
    const u32 count = run_length(column, shared.vocab_size);
    const Run<Type> run = read_run<Type>(raw_logits + column, count, wide);
    const Run<kFloat32> bias = read_run<kFloat32>(biases + column, shared.biased != 0U ? count : 0U, wide);
    float logits[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      const Logit logit = logit_of<Capped>(value_at<Type>(run, k), value_at<kFloat32>(bias, k), shared);
      logits[k] = u32(k) < count ? logit.value : kLeastLogit;
    }
    partition = with_logits<kRun>(partition, logits);
  }
  partition = group_partition(partition, scratch, thread_index);

  // The thread that will overwrite the target's logit is the one that reads it, so the two cannot race.
  const u32 token = target < shared.vocab_size ? u32(target) : ~0U;
  if (thread_index == token / kRowRun % kRowThreads) {
    *loss = as_float(kQuietNanBits);
    if (token < shared.vocab_size) {
      const float bias = shared.biased != 0U ? as_float(biases[token]) : 0.0F;
      *loss = loss_of(logit_of<Capped>(value_of<Type>(u32(raw_logits[token])), bias, shared).value, partition);
    }
  }
  if (shared.backward == 0U) return;

  const float inverse_sum = quotient(1.0F, partition.sum);
  for (u32 column = thread_index * kRowRun; column < shared.vocab_size; column += kLogitTile) {
    const u32 count = run_length(column, shared.vocab_size);
    const Run<Type> run = read_run<Type>(raw_logits + column, count, wide);
    const Run<kFloat32> bias = read_run<kFloat32>(biases + column, shared.biased != 0U ? count : 0U, wide);
    float gradients[kRun];
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) {
      const Logit logit = logit_of<Capped>(value_at<Type>(run, k), value_at<kFloat32>(bias, k), shared);
      const float hit = token - column == u32(k) ? 1.0F : 0.0F;
      gradients[k] = logit_gradient(logit, hit, partition.greatest, inverse_sum, grad_loss);
    }
    write_run<Type>(raw_logits + column, count, wide, run_of<Type>(gradients));
  }
}

template <int Type>
TS_FUNCTION void cross_entropy(TS_DEVICE Stored<Type>* chunk, const TS_DEVICE Stored<kFloat32>* biases,
                               const TS_DEVICE u64* targets, const TS_DEVICE float* grad_losses,
                               TS_DEVICE float* losses, TS_CONSTANT CrossEntropyShared& shared,
                               TS_CONSTANT RowSlice& item, TS_GROUP CrossEntropyScratch& scratch, u32 group,
                               u32 thread_index) {
  const u64 row = item.first + group;
  TS_DEVICE Stored<Type>* raw_logits = chunk + row * shared.vocab_size;
  const u64 target = targets[row];
  if (target == shared.ignored) {
    if (thread_index == 0U) losses[row] = 0.0F;
    const u32 vocab_size = shared.backward != 0U ? shared.vocab_size : 0U;
    for (u32 column = thread_index * kRowRun; column < vocab_size; column += kLogitTile) {
      write_run<Type>(raw_logits + column, run_length(column, vocab_size), item.wide, empty_run<Type>());
    }
  } else if (shared.cap > 0.0F) {
    score_row<Type, true>(raw_logits, biases, target, grad_losses[row], losses + row, shared, item.wide, scratch,
                          thread_index);
  } else {
    score_row<Type, false>(raw_logits, biases, target, grad_losses[row], losses + row, shared, item.wide, scratch,
                           thread_index);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
