#pragma once

#include <vector>

#include "core/quantize_call.h"
#include "gpu/device.h"

namespace tinsmith::gpu {

// The quantized weight is aligned for wide access.
void quantize(Device& device, const QuantizeCall& call);
void dequantize(Device& device, const DequantizeCall& call);
void quantized_matmul(Device& device, const QuantizedMatmulCall& call);

std::vector<Kernel> quantize_kernels();

}  // namespace tinsmith::gpu
