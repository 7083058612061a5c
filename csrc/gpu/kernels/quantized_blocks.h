// Reads a quantized weight.
#pragma once

#include "gpu/kernels/runs.h"
// These are written over the lanes above.
#include "core/quantize.h"

namespace tinsmith {
namespace TS_LANES {

// In the group's memory each level has a bank of its own, whereas constant memory serves one address at a time.
struct LevelTable {
  float levels[kNf4Count];
};

template <int Bits>
TS_FUNCTION void fill_levels(TS_GROUP LevelTable& table, u32 thread_index) {
  if (Bits == kNf4Bits) {
    if (thread_index < u32(kNf4Count)) table.levels[thread_index] = kNf4Levels[thread_index];
    group_barrier();
  }
}

// Of the k-th code in a word.
template <int Bits>
TS_FUNCTION float level_in(u32 word, u32 k, TS_GROUP LevelTable& table) {
  const u32 code = word >> (k * u32(Bits)) & ((1U << Bits) - 1U);
  if (Bits == kInt8Bits) return int8_level(code);
  return table.levels[code];
}

// Weights are counted through the flattened matrix.
template <int Bits>
TS_FUNCTION const TS_DEVICE u32* codes_at(const TS_DEVICE u32* quantized, u64 weight) {
  return quantized + kCodesOffset / 4U + weight / u32(32 / Bits);
}

TS_FUNCTION u32 grid_at(const TS_DEVICE u32* quantized, TS_CONSTANT QuantizedLayout& shape, u64 weight) {
  return quantized[shape.grids_offset / 4U + weight / kWeightBlock / kGroupBlocks];
}

TS_FUNCTION u32 scale_at(const TS_DEVICE u32* quantized, TS_CONSTANT QuantizedLayout& shape, u64 weight) {
  return u32(reinterpret_cast<const TS_DEVICE u8*>(quantized)[shape.scales_offset + weight / kWeightBlock]);
}

template <int Bits>
TS_FUNCTION float factor_at(const TS_DEVICE u32* quantized, TS_CONSTANT QuantizedLayout& shape, u64 weight) {
  return block_factor<Bits>(grid_at(quantized, shape, weight), scale_at(quantized, shape, weight));
}

// The slow way, for widths that leave runs out of step with the words of codes.
template <int Bits>
TS_FUNCTION float weight_at(const TS_DEVICE u32* quantized, TS_CONSTANT QuantizedLayout& shape, u64 weight,
                            TS_GROUP LevelTable& table) {
  const float level = level_in<Bits>(*codes_at<Bits>(quantized, weight), u32(weight) % u32(32 / Bits), table);
  return level * factor_at<Bits>(quantized, shape, weight);
}

}  // namespace TS_LANES
}  // namespace tinsmith
