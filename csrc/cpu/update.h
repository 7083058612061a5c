#pragma once

#include "core/update_call.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

// Returns whether a gradient was non-finite.
bool update(const UpdateCall& call, const ParallelFor& parallel_for);

}  // namespace tinsmith::cpu
