#pragma once

#include <vector>

#include "core/update_call.h"
#include "gpu/device.h"

namespace tinsmith::gpu {

// Sets the 32-bit word behind the handle `non_finite` if a gradient is, and leaves it alone otherwise.
void update(Device& device, const UpdateCall& call, void* non_finite, u64 slice = kSliceElements);

std::vector<Kernel> update_kernels();

}  // namespace tinsmith::gpu
