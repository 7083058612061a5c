// Quantized weights: their GPU kernels' variants, the launch plans, and the checks of a call.
#include "core/quantize.h"

#include <limits>
#include <optional>
#include <string>

#include "dispatch/registry.h"
#include "gpu/rows.h"

namespace tinsmith::ops {
namespace {

using std::int64_t;

constexpr u64 kSearchCost = 4;  // of quantizing a weight, in elements copied
constexpr u64 kSlowPathCost = 4;
constexpr u64 kSimdGroups = kRowThreads / 32;

Kernel quantize_kernel(int type) {
  Kernel kernel = typed_kernel("quantize", "quantize", {type}, kRowThreads);
  kernel.slots = {reads(type), {"u32", true}};
  kernel.shared = TS_STRUCT(QuantizeShared);
  kernel.item = TS_STRUCT(RowSlice);
  return kernel;
}

// What the two kernels that read a quantized weight have in common.
Kernel reading_kernel(const std::string& op, int type, int bits) {
  Kernel kernel;
  kernel.op = op;
  kernel.name = op + (bits == kInt8Bits ? "_int8_" : "_nf4_") + type_name(type);
  kernel.file = "gpu/kernels/" + op + ".h";
  kernel.body = op + "<" + std::to_string(type) + ", " + std::to_string(bits) + ">";
  kernel.scratch = "LevelTable";
  kernel.threads = kRowThreads;
  kernel.resident_groups = 4;
  return kernel;
}

Kernel dequantize_kernel(int type, int bits) {
  Kernel kernel = reading_kernel("dequantize", type, bits);
  kernel.slots = {{"u32", false}, writes(type)};
  kernel.shared = TS_STRUCT(DequantizeShared);
  kernel.item = TS_STRUCT(DequantizeItem);
  return kernel;
}

Kernel matmul_kernel(int type, int bits) {
  Kernel kernel = reading_kernel("quantized_matmul", type, bits);
  kernel.slots = {reads(type), {"u32", false}, reads(type), writes(type)};
  kernel.shared = TS_STRUCT(QuantizedMatmulShared);
  kernel.item = TS_STRUCT(RowSlice);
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

void launch_quantized_matmul(Device& device, const QuantizedMatmulCall& call) {
  const QuantizedWeight& weight = call.weight;
  const bool biased = call.bias.count != 0;
  const bool wide = weight.shape.columns % kMatmulSpan == 0 && aligned(call.input);
  // However short a row is, it takes a SIMD group a turn.
  const u64 row_cost = call.tokens * std::max<u64>(weight.shape.columns, u64{32} * kMatmulSpan);
  Batch batch(QuantizedMatmulShared{weight.shape, static_cast<u32>(call.tokens), biased ? 1U : 0U});
  slice_rows(weight.shape.rows, row_cost * (wide ? 1 : kSlowPathCost), wide, [&](const RowSlice& rows) {
    batch.add({call.input.handle, weight.handle, biased ? call.bias.handle : call.input.handle, call.output.handle},
              rows, divide_up(divide_up(rows.count, kMatmulRows) * call.tokens, kSimdGroups));
  });
  device.launch(matmul_kernel(call.input.type, weight.bits), batch);
}

// The shape is passed, since reading the header would make the host wait for a GPU.
QuantizedWeight locate_weight(const Target& target, const Tensor& quantized, int64_t bits, int64_t rows,
                              int64_t columns) {
  constexpr int64_t kLongest = std::numeric_limits<std::int32_t>::max();
  target.require(bits == kNf4Bits || bits == kInt8Bits, "a code", "has 4 or 8 bits");
  target.require(rows > 0 && rows <= kLongest && columns > 0 && columns <= kLongest, "an axis of the weight",
                 "must be from 1 to 2^31 - 1 long");
  target.require(quantized.dtype == Dtype::kUint8, "the quantized weight", "must be uint8");
  QuantizedWeight weight = quantized_weight(static_cast<int>(bits), static_cast<u64>(rows), static_cast<u64>(columns));
  weight.handle = target.buffer(quantized, weight.bytes(), "the quantized weight");
  return weight;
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

void quantized_matmul(const Target& target, const Tensor& input, const Tensor& quantized,
                      const std::optional<Tensor>& bias, const Tensor& output, int64_t bits, int64_t rows,
                      int64_t columns) {
  constexpr u64 kMostTokens = 64;  // a dispatch is sliced by the weight's rows alone
  QuantizedMatmulCall call{.input = target.contiguous(input, "the input"),
                           .weight = locate_weight(target, quantized, bits, rows, columns),
                           .output = target.contiguous(output, "the output"),
                           .tokens = input.row_count()};
  const QuantizedLayout& shape = call.weight.shape;
  target.require(input.row_width() == shape.columns && call.tokens <= kMostTokens, "the input",
                 "must have at most 64 rows, as wide as the weight's");
  target.require(call.output.count == call.tokens * shape.rows && call.output.type == call.input.type, "the output",
                 "must have the input's dtype, and a row for each of its rows");
  if (bias) {
    call.bias = target.contiguous(*bias, "the bias");
    target.require(call.bias.count == shape.rows && call.bias.type == call.input.type, "the bias",
                   "must have the input's dtype, and an element for each row of the weight");
  }
  target.run(call, launch_quantized_matmul);
}

}  // namespace

void register_quantize(Registry& registry) {
  registry.add_op<quantize>(
      "quantize_kernel(Tensor values, Tensor(a!) quantized, int bits, int rows, int columns, int first_group, "
      "bool emulate) -> ()");
  registry.add_op<dequantize>(
      "dequantize_kernel(Tensor quantized, Tensor(a!) output, int bits, int rows, int columns, int row, int column, "
      "bool emulate) -> ()");
  registry.add_op<quantized_matmul>(
      "quantized_matmul_kernel(Tensor input, Tensor quantized, Tensor? bias, Tensor(a!) output, int bits, int rows, "
      "int columns, bool emulate) -> ()");
  for (const int type : kTypes) {
    registry.add_kernel(quantize_kernel(type));
    for (const int bits : {kInt8Bits, kNf4Bits}) {
      registry.add_kernel(dequantize_kernel(type, bits));
      registry.add_kernel(matmul_kernel(type, bits));
    }
  }
}

}  // namespace tinsmith::ops
