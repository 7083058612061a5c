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
  const auto add_block = [&](u64 block, const Stored<Type>* source, u64 stride) TS_INLINED {
    F32 parts[Tokens] = {};
    TS_UNROLL
    for (u64 vector = 0; vector < kBlockVectors; ++vector) {
      const F32 levels = blocks.levels(block, vector);
      TS_UNROLL
      for (u64 token = 0; token < Tokens; ++token) {
        parts[token] =
            fused(levels, read_values<Type>(source + token * stride + vector * kWidth, kWidth), parts[token]);
      }
    }
    const F32 factor = blocks.factor(block);
    TS_UNROLL
    for (u64 token = 0; token < Tokens; ++token) sums[token] = fused(parts[token], factor, sums[token]);
  };
  each_block(row * shape.columns, shape.columns, [&](u64 block, u64 skipped, u64 length, u64 done) TS_INLINED {
    if (length == kWeightBlock) return add_block(block, inputs + done, shape.columns);
    // The block's other weights belong to other rows, and meet zeros.
    Stored<Type> staged[Tokens * kWeightBlock] = {};
    for (u64 token = 0; token < Tokens; ++token) {
      std::memcpy(staged + token * kWeightBlock + skipped, inputs + token * shape.columns + done,
                  length * sizeof *inputs);
    }
    add_block(block, staged, kWeightBlock);
  });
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
