#pragma once

#include <vector>

#include "core/quantize_call.h"
#include "gpu/device.h"

namespace tinsmith::gpu {

// The packed weight is aligned for wide access.
void quantize(Device& device, const QuantizeCall& call);
void dequantize(Device& device, const DequantizeCall& call);
void quantized_product(Device& device, const QuantizedProductCall& call);

std::vector<Kernel> quantize_kernels();

}  // namespace tinsmith::gpu
