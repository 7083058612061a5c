#include "cpu/rows.h"

#include <algorithm>

#include "core/launch_counts.h"
#include "cpu/kernel_table.h"

namespace tinsmith::cpu {
namespace {

constexpr u64 kLeastShare = 16384;  // elements; fewer are not worth waking a thread for

// Runs the kernel over `count` items of `size` elements each.
template <class Call>
void share(const char* op, void (*kernel)(const Call&, u64, u64), const Call& call, u64 count, u64 size,
           const ParallelFor& parallel_for) {
  if (count == 0 || size == 0) return;
  const u64 grain = divide_up(kLeastShare, size);
  parallel_for(divide_up(count, grain),
               [&](u64 begin, u64 end) { kernel(call, begin * grain, std::min(end * grain, count)); });
  count_launch(op, "cpu");
}

}  // namespace

void rope(const RopeCall& call, const ParallelFor& parallel_for) {
  const RopeShared& shared = call.shared;
  share("rope", kernels().rope, call, call.batch * shared.heads * shared.length, shared.width, parallel_for);
}

void rms_norm(const RmsNormCall& call, const ParallelFor& parallel_for) {
  share(call.gradient.count != 0 ? "rms_norm_backward" : "rms_norm", kernels().rms_norm, call, call.bands,
        u64{call.shared.band_rows} * call.shared.width, parallel_for);
}

void glu(const GluCall& call, const ParallelFor& parallel_for) {
  share(call.gradient.count != 0 ? "glu_backward" : "glu", kernels().glu, call, call.rows * call.shared.width, 1,
        parallel_for);
}

void cross_entropy(const CrossEntropyCall& call, const ParallelFor& parallel_for) {
  share("cross_entropy", kernels().cross_entropy, call, call.rows, call.shared.vocab_size, parallel_for);
}

void column_sum(const ColumnSumCall& call, const ParallelFor& parallel_for) {
  share("column_sum", kernels().column_sum, call, call.shared.width, call.shared.rows, parallel_for);
}

void quantize(const QuantizeCall& call, const ParallelFor& parallel_for) {
  constexpr u64 kGroupWeights = u64{kGroupBlocks} * kWeightBlock;
  share("quantize", kernels().quantize, call, divide_up(call.values.count, kGroupWeights), kGroupWeights, parallel_for);
}

void dequantize(const DequantizeCall& call, const ParallelFor& parallel_for) {
  share("dequantize", kernels().dequantize, call, call.output.count, 1, parallel_for);
}

void quantized_matmul(const QuantizedMatmulCall& call, const ParallelFor& parallel_for) {
  share("quantized_matmul", kernels().quantized_matmul, call, call.weight.shape.rows, call.input.count, parallel_for);
}

}  // namespace tinsmith::cpu
