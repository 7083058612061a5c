// One instruction set's entry points.
#pragma once

#include "cpu/kernel_table.h"

namespace tinsmith::TS_LANES {

bool update(const cpu::UpdateSlice& slice, const UpdateShared& shared);
float square_sum(const void* tensor, int type, u64 start, u64 end, const SquareSumShared& shared);
void rope(const RopeCall& call, u64 begin, u64 end);
void glu(const GluCall& call, u64 begin, u64 end);
void rms_norm(const RmsNormCall& call, u64 begin, u64 end);
void cross_entropy(const CrossEntropyCall& call, u64 begin, u64 end);
void column_sum(const ColumnSumCall& call, u64 begin, u64 end);
void quantize(const QuantizeCall& call, u64 begin, u64 end);
void dequantize(const DequantizeCall& call, u64 begin, u64 end);
void quantized_matmul(const QuantizedMatmulCall& call, u64 begin, u64 end);
void attention_forward(const cpu::AttentionWork& work, u64 item, cpu::AttentionScratch& scratch);
void attention_backward(const cpu::AttentionWork& work, u64 item, cpu::AttentionScratch& scratch);
void attention_sums(const cpu::AttentionWork& work, u64 head);

extern const cpu::KernelTable kKernels;

}  // namespace tinsmith::TS_LANES
