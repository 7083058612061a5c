#include "gpu/quantize.h"

#include <string>

#include "gpu/rows.h"

namespace tinsmith::gpu {
namespace {

constexpr u64 kSearchCost = 4;  // of quantizing a weight, in elements copied
constexpr u64 kSlowPathCost = 4;
constexpr u64 kSimdGroups = kRowThreads / 32;

Kernel quantize_kernel(int type) {
  return {
      .op = "quantize",
      .name = std::string("quantize_") + type_name(type),
      .file = "gpu/kernels/quantize.h",
      .body = "quantize<" + std::to_string(type) + ">",
      .slots = {{stored_type(type), false}, {"u32", true}},
      .shared = {"QuantizeShared", sizeof(QuantizeShared)},
      .item = {"RowSlice", sizeof(RowSlice)},
      .scratch = {},
      .threads = kRowThreads,
  };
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
  kernel.slots = {{"u32", false}, {stored_type(type), true}};
  kernel.shared = {"DequantizeShared", sizeof(DequantizeShared)};
  kernel.item = {"DequantizeItem", sizeof(DequantizeItem)};
  return kernel;
}

Kernel matmul_kernel(int type, int bits) {
  Kernel kernel = reading_kernel("quantized_matmul", type, bits);
  kernel.slots = {{stored_type(type), false}, {"u32", false}, {stored_type(type), false}, {stored_type(type), true}};
  kernel.shared = {"QuantizedMatmulShared", sizeof(QuantizedMatmulShared)};
  kernel.item = {"RowSlice", sizeof(RowSlice)};
  return kernel;
}

}  // namespace

void quantize(Device& device, const QuantizeCall& call) {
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

void dequantize(Device& device, const DequantizeCall& call) {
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

void quantized_matmul(Device& device, const QuantizedMatmulCall& call) {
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

std::vector<Kernel> quantize_kernels() {
  std::vector<Kernel> kernels;
  for (const int type : kTypes) {
    kernels.push_back(quantize_kernel(type));
    for (const int bits : {kInt8Bits, kNf4Bits}) {
      kernels.insert(kernels.end(), {dequantize_kernel(type, bits), matmul_kernel(type, bits)});
    }
  }
  return kernels;
}

}  // namespace tinsmith::gpu
