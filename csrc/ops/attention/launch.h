// Launches attention, a slice at a time, so that the caller can end Metal's command buffer in between.
#pragma once

#include <vector>

#include "core/attention.h"
#include "ops/attention/plan.h"

namespace tinsmith::ops {

struct AttentionCall : AttentionOperands {
  Dialect tuning = Dialect::kMetal;  // whose tiles to use; CUDA can run either's
  u64 slice_operations = 0;          // zero for no limit; a limit needs Metal's tuning
};

// For a call of attention_splits() > 0: contiguous floats, [splits, batch, heads, queries, value width or 2].
struct AttentionSplits {
  void* outputs = nullptr;
  void* statistics = nullptr;
};

// Each runs the slice at `progress`, which is zero at first, and returns that of the next slice, or zero at the end.
u64 attention_forward(Device& device, const AttentionCall& call, const AttentionSplits& splits, u64 progress);
u64 attention_backward(Device& device, const AttentionCall& call, const AttentionGradients& gradients, u64 progress);

std::vector<Kernel> attention_kernels(Dialect dialect);

}  // namespace tinsmith::ops
