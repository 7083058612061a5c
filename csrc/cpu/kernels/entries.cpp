#include "cpu/kernels/entries.h"

namespace tinsmith::TS_LANES {

const cpu::KernelTable kKernels = {
    .update = update,
    .square_sum = square_sum,
    .rope = rope,
    .glu = glu,
    .rms_norm = rms_norm,
    .cross_entropy = cross_entropy,
    .column_sum = column_sum,
    .quantize = quantize,
    .dequantize = dequantize,
    .quantized_matmul = quantized_matmul,
    .attention_forward = attention_forward,
    .attention_backward = attention_backward,
    .attention_sums = attention_sums,
};

}  // namespace tinsmith::TS_LANES
