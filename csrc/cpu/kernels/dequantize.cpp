// Dequantizes a range of the output's elements.
#include "cpu/kernels/quantized_blocks.h"

namespace tinsmith::TS_LANES {
namespace {

template <int Type, int Bits>
void dequantize_stretch(const QuantizedWeight& weight, u64 first, u64 count, Stored<Type>* outputs) {
  const QuantizedBlocks<Bits> blocks(weight);
  each_block(first, count, [&](u64 block, u64 skipped, u64 length, u64 done) TS_INLINED {
    Stored<Type> staged[kWeightBlock];
    Stored<Type>* const target = length == kWeightBlock ? outputs + done : staged;
    const F32 factor = blocks.factor(block);
    for (u64 vector = 0; vector < kBlockVectors; ++vector) {
      write_values<Type>(target + vector * kWidth, kWidth, blocks.levels(block, vector) * factor);
    }
    if (length != kWeightBlock) std::memcpy(outputs + done, staged + skipped, length * sizeof *outputs);
  });
}

}  // namespace

template <>
void cpu_kernel(const DequantizeCall& call, u64 begin, u64 end) {
  while (begin < end) {
    const u64 column = begin % call.width;
    const u64 count = call.width - column < end - begin ? call.width - column : end - begin;
    const u64 first = call.first + begin / call.width * call.weight.shape.columns + column;
    with_type_and_bits(call.output.type, call.weight.bits, [&]<int Type, int Bits>() {
      dequantize_stretch<Type, Bits>(call.weight, first, count, elements_of<Type>(call.output) + begin);
    });
    begin += count;
  }
}

}  // namespace tinsmith::TS_LANES
