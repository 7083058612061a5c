// Attention on the CPU's threads. Results do not depend on their number.
#pragma once

#include "core/attention.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

void attention_forward(const AttentionOperands& call, const ParallelFor& parallel_for);
void attention_backward(const AttentionOperands& call, const AttentionGradients& gradients,
                        const ParallelFor& parallel_for);

}  // namespace tinsmith::cpu
