#include "gpu/quantize.h"

#include <optional>

#include "cpu/rows.h"
#include "torch/rows.h"

namespace tinsmith::binding {
namespace {

using std::int64_t;

// The shape is passed, since reading the header would make the host wait for a GPU.
QuantizedWeight locate_weight(const Target& target, const Tensor& quantized, int64_t bits, int64_t rows,
                              int64_t columns) {
  constexpr int64_t kLongest = std::numeric_limits<std::int32_t>::max();
  target.require(bits == kNf4Bits || bits == kInt8Bits, "a code", "has 4 or 8 bits");
  target.require(rows > 0 && rows <= kLongest && columns > 0 && columns <= kLongest, "an axis of the weight",
                 "must be from 1 to 2^31 - 1 long");
  target.require(quantized.scalar_type() == ScalarType::Byte, "the quantized weight", "must be uint8");
  QuantizedWeight weight = quantized_weight(static_cast<int>(bits), static_cast<u64>(rows), static_cast<u64>(columns));
  weight.handle = target.buffer(quantized, weight.bytes(), "the quantized weight");
  return weight;
}

Operand contiguous(const Target& target, const Tensor& tensor, const char* name) {
  const Operand operand = target.operand(tensor, name);
  target.require(!operand.strided(), name, "must be contiguous");
  return operand;
}

void quantize(const Tensor& values, const Tensor& quantized, int64_t bits, int64_t rows, int64_t columns,
              int64_t first_group, bool emulate) {
  constexpr u64 kGroupWeights = u64{kGroupBlocks} * kWeightBlock;
  const Target target("quantize", quantized, emulate);
  const QuantizeCall call{contiguous(target, values, "the values"),
                          locate_weight(target, quantized, bits, rows, columns), static_cast<u64>(first_group)};
  target.require(call.first_group <= call.weight.count() / kGroupWeights, "the first group", "must lie in the weight");
  const u64 left = call.weight.count() - call.first_group * kGroupWeights;
  target.require(call.values.count == left || (call.values.count < left && call.values.count % kGroupWeights == 0),
                 "the values", "must end with a group, or with the weight");
  if (target.gpu() != nullptr) {
    gpu::quantize(*target.gpu(), call);
  } else {
    cpu::quantize(call, torch_threads);
  }
}

void dequantize(const Tensor& quantized, const Tensor& output, int64_t bits, int64_t rows, int64_t columns, int64_t row,
                int64_t column, bool emulate) {
  const Target target("dequantize", quantized, emulate);
  const QuantizedWeight weight = locate_weight(target, quantized, bits, rows, columns);
  target.require(output.dim() == 2 && row >= 0 && column >= 0 && row <= rows - output.size(0) &&
                     column <= columns - output.size(1),
                 "the output", "must be a rectangle within the weight");
  const DequantizeCall call = dequantize_call(weight, contiguous(target, output, "the output"), static_cast<u64>(row),
                                              static_cast<u64>(column), row_width(output));
  if (target.gpu() != nullptr) {
    gpu::dequantize(*target.gpu(), call);
  } else {
    cpu::dequantize(call, torch_threads);
  }
}

void quantized_matmul(const Tensor& input, const Tensor& quantized, const std::optional<Tensor>& bias,
                      const Tensor& output, int64_t bits, int64_t rows, int64_t columns, bool emulate) {
  constexpr u64 kMostTokens = 64;  // a dispatch is sliced by the weight's rows alone
  const Target target("quantized_matmul", quantized, emulate);
  QuantizedMatmulCall call{.input = contiguous(target, input, "the input"),
                           .weight = locate_weight(target, quantized, bits, rows, columns),
                           .output = contiguous(target, output, "the output"),
                           .tokens = row_count(input)};
  const QuantizedLayout& shape = call.weight.shape;
  target.require(row_width(input) == shape.columns && call.tokens <= kMostTokens, "the input",
                 "must have at most 64 rows, as wide as the weight's");
  target.require(call.output.count == call.tokens * shape.rows && call.output.type == call.input.type, "the output",
                 "must have the input's dtype, and a row for each of its rows");
  if (bias) {
    call.bias = contiguous(target, *bias, "the bias");
    target.require(call.bias.count == shape.rows && call.bias.type == call.input.type, "the bias",
                   "must have the input's dtype, and an element for each row of the weight");
  }
  if (target.gpu() != nullptr) {
    gpu::quantized_matmul(*target.gpu(), call);
  } else {
    cpu::quantized_matmul(call, torch_threads);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tinsmith, library) {
  library.def(
      "quantize_kernel(Tensor values, Tensor(a!) quantized, int bits, int rows, int columns, int first_group, "
      "bool emulate) -> ()");
  library.def(
      "dequantize_kernel(Tensor quantized, Tensor(a!) output, int bits, int rows, int columns, int row, int column, "
      "bool emulate) -> ()");
  library.def(
      "quantized_matmul_kernel(Tensor input, Tensor quantized, Tensor? bias, Tensor(a!) output, int bits, int rows, "
      "int columns, bool emulate) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tinsmith, CompositeExplicitAutograd, library) {
  library.impl("quantize_kernel", TORCH_BOX(&quantize));
  library.impl("dequantize_kernel", TORCH_BOX(&dequantize));
  library.impl("quantized_matmul_kernel", TORCH_BOX(&quantized_matmul));
}

}  // namespace tinsmith::binding
