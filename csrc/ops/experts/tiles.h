// The variants of the experts' matmuls on a GPU, and their launch plans.
#pragma once

#include "core/expert_matmul.h"
#include "dispatch/registry.h"

namespace tinsmith::ops {

void launch_expert_matmul(Device& device, const ExpertMatmulCall& call);
void launch_expert_gradient(Device& device, const ExpertGradientCall& call);

void add_expert_matmul_kernels(Registry& registry);

}  // namespace tinsmith::ops
