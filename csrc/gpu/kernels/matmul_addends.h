// What the matmul of a few tokens adds to each of its sums: the bias, and the second half of an adapter.
#pragma once

#include "gpu/kernels/runs.h"
// This is written over the lanes above.
#include "core/quantized_matmul.h"

namespace tinsmith {
namespace TS_LANES {

// A share of one output's addend, where `parts` threads compute it together.
struct AddendPart {
  u32 token;
  u64 row;
  u32 part;
  u32 parts;
};

template <int LoraType>
TS_FUNCTION float adapter_part(const TS_DEVICE u32* hidden, const TS_DEVICE u8* lora_b,
                               TS_CONSTANT QuantizedMatmulItem& item, AddendPart place) {
  const TS_DEVICE u32* left = hidden + u64(place.token) * item.rank;
  const TS_DEVICE Stored<LoraType>* right =
      reinterpret_cast<const TS_DEVICE Stored<LoraType>*>(lora_b) + place.row * item.rank;
  float sum = 0.0F;
  TS_ROLLED
  for (u32 column = place.part * kRowRun; column < item.rank; column += place.parts * kRowRun) {
    const u32 count = run_length(column, item.rank);
    const Run<kFloat32> values = read_run<kFloat32>(left + column, count, item.lora_wide);
    const Run<LoraType> weights = read_run<LoraType>(right + column, count, item.lora_wide);
    TS_UNROLL
    for (int k = 0; k < kRun; ++k) sum = fused(value_at<kFloat32>(values, k), value_at<LoraType>(weights, k), sum);
  }
  return sum;
}

template <int Type>
TS_FUNCTION float addend_part(const TS_DEVICE Stored<Type>* biases, const TS_DEVICE u32* hidden,
                              const TS_DEVICE u8* lora_b, TS_CONSTANT QuantizedMatmulItem& item, AddendPart place) {
  const float bias = item.biased != 0U && place.part == 0U ? value_of<Type>(u32(biases[place.row])) : 0.0F;
  if (item.rank == 0U) return bias;
  if (Type == kFloat32 || item.lora_type == u32(kFloat32)) {
    return bias + adapter_part<kFloat32>(hidden, lora_b, item, place);
  }
  return bias + adapter_part<Type>(hidden, lora_b, item, place);
}

}  // namespace TS_LANES
}  // namespace tinsmith
