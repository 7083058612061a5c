// Quantized weights: their GPU kernels' variants, the launch plans, and the checks of a call.
#include "core/quantize.h"

#include "dispatch/registry.h"
#include "gpu/rows.h"
#include "ops/quantized/weight.h"

namespace tinsmith::ops {
namespace {

using std::int64_t;

constexpr u64 kSearchCost = 4;  // of quantizing a weight, in elements copied
constexpr u64 kSlowPathCost = 4;

Kernel quantize_kernel(int type) {
  Kernel kernel = typed_kernel("quantize", "quantize", {type}, kRowThreads);
  kernel.slots = {reads(type), {"u32", true}};
  kernel.shared = TS_STRUCT(QuantizeShared);
  kernel.item = TS_STRUCT(RowSlice);
  return kernel;
}

Kernel dequantize_kernel(int type, int bits) {
  Kernel kernel = reading_kernel("dequantize", type, bits);
  kernel.slots = {{"u32", false}, writes(type)};
  kernel.shared = TS_STRUCT(DequantizeShared);
  kernel.item = TS_STRUCT(DequantizeItem);
  return kernel;
}

// Here and below, the quantized weight is aligned for wide access.
void launch_quantize(Device& device, const QuantizeCall& call) {
  constexpr u64 kBlockCost = kWeightBlock * kSearchCost;
  static_assert(kSliceElements / kBlockCost % kGroupBlocks == 0, "no slice may divide a group");
  const QuantizedWeight& weight = call.weight;
  Batch batch(
      QuantizeShared{weight.shape, call.first_group * kGroupBlocks, call.values.count, static_cast<u64>(weight.bits)});
  slice_rows(divide_up(call.values.count, kWeightBlock), kBlockCost, aligned(call.values), [&](const RowSlice& blocks) {
    batch.add({call.values.handle, weight.handle}, blocks, divide_up(blocks.count, kRowThreads));
  });
  device.launch(quantize_kernel(call.values.type), batch);
}

void launch_dequantize(Device& device, const DequantizeCall& call) {
  const QuantizedWeight& weight = call.weight;
  const bool in_step = call.first % kRowRun == 0 && (call.rows == 1 || weight.shape.columns % kRowRun == 0);
  const bool wide = aligned(call.output, {call.rows > 1 ? call.width : 0});
  const u64 cost = in_step ? 1 : kSlowPathCost;
  Batch batch(DequantizeShared{weight.shape, call.first, call.width, in_step ? 1U : 0U});
  for (u64 column = 0; column < call.width; column += kSliceElements / cost) {
    const u64 columns = std::min(kSliceElements / cost, call.width - column);
    const u64 runs = divide_up(columns, kRowRun);
    slice_rows(call.rows, runs * kRowRun * cost, wide, [&](const RowSlice& rows) {
      const DequantizeItem item{rows, column, static_cast<u32>(columns), static_cast<u32>(runs)};
      batch.add({weight.handle, call.output.handle}, item,
                divide_up(rows.count * runs, u64{kDequantizeRuns} * kRowThreads));
    });
  }
  device.launch(dequantize_kernel(call.output.type, weight.bits), batch);
}

void quantize(const Target& target, const Tensor& values, const Tensor& quantized, int64_t bits, int64_t rows,
              int64_t columns, int64_t first_group) {
  const QuantizeCall call{target.contiguous(values, "the values"),
                          locate_weight(target, quantized, bits, rows, columns), static_cast<u64>(first_group)};
  target.require(call.first_group <= call.weight.count() / kGroupWeights, "the first group", "must lie in the weight");
  const u64 left = call.weight.count() - call.first_group * kGroupWeights;
  target.require(call.values.count == left || (call.values.count < left && call.values.count % kGroupWeights == 0),
                 "the values", "must end with a group, or with the weight");
  target.run(call, launch_quantize);
}

void dequantize(const Target& target, const Tensor& quantized, const Tensor& output, int64_t bits, int64_t rows,
                int64_t columns, int64_t row, int64_t column) {
  const QuantizedWeight weight = locate_weight(target, quantized, bits, rows, columns);
  target.require(output.dim() == 2 && row >= 0 && column >= 0 && row <= rows - output.size(0) &&
                     column <= columns - output.size(1),
                 "the output", "must be a rectangle within the weight");
  const DequantizeCall call = dequantize_call(weight, target.contiguous(output, "the output"), static_cast<u64>(row),
                                              static_cast<u64>(column), output.row_width());
  target.run(call, launch_dequantize);
}

}  // namespace

void register_quantize(Registry& registry) {
  registry.add_op<quantize>(
      "quantize_kernel(Tensor values, Tensor(a!) quantized, int bits, int rows, int columns, int first_group, "
      "bool emulate) -> ()");
  registry.add_op<dequantize>(
      "dequantize_kernel(Tensor quantized, Tensor(a!) output, int bits, int rows, int columns, int row, int column, "
      "bool emulate) -> ()");
  for (const int type : kTypes) {
    registry.add_kernel(quantize_kernel(type));
    for (const int bits : {kInt8Bits, kNf4Bits}) registry.add_kernel(dequantize_kernel(type, bits));
  }
}

}  // namespace tinsmith::ops
