// Runs an op of the registry on one of torch's devices, for an eager call or for a tape.
#pragma once

#include <cstdint>
#include <span>

#include "dispatch/registry.h"
#include "torch/owned.h"

namespace tinsmith::binding {

// From torch's number for it.
void describe_dtype(ops::Tensor& view, std::int32_t dtype);

// There a tensor's data pointer is no address, and a kernel is given the tensor itself.
bool is_metal(const Kind& kind, bool emulate);

// `kind` is that of the op's first plain Tensor.
ops::Result launch(const ops::Op& op, std::span<const ops::Argument> arguments, const Kind& kind, bool emulate);

}  // namespace tinsmith::binding
