// The matmul of a few tokens with a range of a quantized weight's rows, which are dequantized in registers.
#include "cpu/kernels/quantized_blocks.h"

#include "core/reduce.h"

namespace tinsmith::TS_LANES {
namespace {

constexpr u64 kTokensTogether = 4;

template <int Type, int Bits, u64 Tokens>
void multiply_row(const QuantizedMatmulCall& call, u64 row, u64 first_token) {
  const QuantizedLayout& shape = call.weight.shape;
  const QuantizedBlocks<Bits> blocks(call.weight);
  const Stored<Type>* const inputs = elements_of<Type>(call.input) + first_token * shape.columns;
  F32 sums[Tokens] = {};
  add_products<Type, Bits, Tokens>(sums, blocks, row * shape.columns, inputs, shape.columns);
  const F32 bias = call.bias.count == 0 ? splat(0.0F) : read_values<Type>(elements_of<Type>(call.bias) + row, 1);
  for (u64 token = 0; token < Tokens; ++token) {
    write_values<Type>(elements_of<Type>(call.output) + (first_token + token) * shape.rows + row, 1,
                       reduce_sum<kWidth>(sums[token]) + bias);
  }
}

}  // namespace

template <>
void cpu_kernel(const QuantizedMatmulCall& call, u64 begin, u64 end) {
  with_type_and_bits(call.input.type, call.weight.bits, [&]<int Type, int Bits>() {
    for (u64 row = begin; row < end; ++row) {
      u64 token = 0;
      for (; token + kTokensTogether <= call.tokens; token += kTokensTogether) {
        multiply_row<Type, Bits, kTokensTogether>(call, row, token);
      }
      for (; token < call.tokens; ++token) multiply_row<Type, Bits, 1>(call, row, token);
    }
  });
}

}  // namespace tinsmith::TS_LANES
