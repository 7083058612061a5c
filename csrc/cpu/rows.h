// The ops that work row by row, shared among threads.
#pragma once

#include "core/column_sum_call.h"
#include "core/cross_entropy_call.h"
#include "core/glu_call.h"
#include "core/quantize_call.h"
#include "core/rms_norm_call.h"
#include "core/rope_call.h"
#include "tinsmith/runtime.h"

namespace tinsmith::cpu {

void rope(const RopeCall& call, const ParallelFor& parallel_for);
void rms_norm(const RmsNormCall& call, const ParallelFor& parallel_for);
void glu(const GluCall& call, const ParallelFor& parallel_for);
void cross_entropy(const CrossEntropyCall& call, const ParallelFor& parallel_for);
void column_sum(const ColumnSumCall& call, const ParallelFor& parallel_for);
void quantize(const QuantizeCall& call, const ParallelFor& parallel_for);
void dequantize(const DequantizeCall& call, const ParallelFor& parallel_for);
void quantized_matmul(const QuantizedMatmulCall& call, const ParallelFor& parallel_for);

}  // namespace tinsmith::cpu
