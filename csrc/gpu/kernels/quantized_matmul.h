// The matmul of a few tokens with a quantized weight, where quantized_fragments.h would not pay, or cannot be used.
//
// A SIMD group multiplies one token with kMatmulRows rows. Neighbouring groups do the same rows for other tokens, and
// find them in the cache.
#pragma once

#include "gpu/kernels/matmul_addends.h"
#include "gpu/kernels/quantized_blocks.h"
// This is written over the lanes above.
#include "core/reduce.h"

namespace tinsmith {
namespace TS_LANES {

// Adds the products over the span from `column` on, which lies within one block of each row.
template <int Type, int Bits>
TS_FUNCTION void add_span(TS_THREAD float* sums, const TS_DEVICE Stored<Type>* input, const TS_DEVICE u32* quantized,
                          TS_CONSTANT QuantizedLayout& shape, const TS_THREAD u64* starts, u32 column,
                          TS_GROUP LevelTable& table) {
  const u32 per_word = u32(32 / Bits);
  Registers<u16, int(kMatmulSpan) * Bits / 16> codes[kMatmulRows];
  float factors[kMatmulRows];
  float parts[kMatmulRows];
  TS_UNROLL
  for (u32 row = 0; row < kMatmulRows; ++row) {
    const TS_DEVICE u32* words = codes_at<Bits>(quantized, starts[row] + column);
    load_runs(codes[row], reinterpret_cast<const TS_DEVICE u16*>(words), kRowRun);
    factors[row] = factor_at<Bits>(quantized, shape, starts[row] + column);
    parts[row] = 0.0F;
  }
  Registers<Stored<Type>, int(kMatmulSpan)> values;
  load_runs(values, input + column, kRowRun);
  TS_UNROLL
  for (u32 k = 0; k < kMatmulSpan; ++k) {
    const float value = value_of<Type>(get(values, int(k)));
    TS_UNROLL
    for (u32 row = 0; row < kMatmulRows; ++row) {
      parts[row] = fused(level_in<Bits>(codes[row].words[k / per_word], k % per_word, table), value, parts[row]);
    }
  }
  TS_UNROLL
  for (u32 row = 0; row < kMatmulRows; ++row) sums[row] = fused(parts[row], factors[row], sums[row]);
}

// Adds a lane's share of the input's products with the rows that begin at `starts`.
template <int Type, int Bits>
TS_FUNCTION void add_rows(TS_THREAD float* sums, const TS_DEVICE Stored<Type>* input, const TS_DEVICE u32* quantized,
                          TS_CONSTANT QuantizedLayout& shape, const TS_THREAD u64* starts, u32 width, u32 wide,
                          u32 lane, TS_GROUP LevelTable& table) {
  if (wide != 0U) {
    for (u32 column = lane * kMatmulSpan; column < width; column += u32(kSimdWidth) * kMatmulSpan) {
      add_span<Type, Bits>(sums, input, quantized, shape, starts, column, table);
    }
  } else {
    for (u32 column = lane; column < width; column += u32(kSimdWidth)) {
      const float value = value_of<Type>(u32(input[column]));
      TS_UNROLL
      for (u32 row = 0; row < kMatmulRows; ++row) {
        sums[row] = fused(weight_at<Bits>(quantized, shape, starts[row] + column, table), value, sums[row]);
      }
    }
  }
}

template <int Type, int Bits>
TS_FUNCTION void quantized_matmul(const TS_DEVICE Stored<Type>* inputs, const TS_DEVICE u32* quantized,
                                  const TS_DEVICE Stored<Type>* biases, const TS_DEVICE u32* hidden,
                                  const TS_DEVICE u8* lora_b, TS_DEVICE Stored<Type>* outputs,
                                  TS_CONSTANT QuantizedMatmulShared& shared, TS_CONSTANT QuantizedMatmulItem& item,
                                  TS_GROUP LevelTable& table, u32 group, u32 thread_index) {
  fill_levels<Bits>(table, thread_index);
  const u32 simd_group = (group * kRowThreads + thread_index) / u32(kSimdWidth);
  const u32 lane = thread_index % u32(kSimdWidth);
  const u32 token = simd_group % shared.tokens;
  const u32 first_row = simd_group / shared.tokens * kMatmulRows;
  const u32 width = first_row < item.rows.count ? shared.columns : 0U;
  const TS_DEVICE Stored<Type>* input = inputs + u64(token) * shared.columns;
  u64 starts[kMatmulRows];
  float sums[kMatmulRows];
  TS_UNROLL
  for (u32 row = 0; row < kMatmulRows; ++row) {
    starts[row] =
        (item.rows.first + (first_row + row < item.rows.count ? first_row + row : first_row)) * shared.columns;
    sums[row] = 0.0F;
  }
  add_rows<Type, Bits>(sums, input, quantized, item.shape, starts, width, item.rows.wide, lane, table);
  TS_UNROLL
  for (u32 row = 0; row < kMatmulRows; ++row) {
    const bool exists = first_row + row < item.rows.count;
    const AddendPart place = {token, item.rows.first + first_row + row, lane, u32(kSimdWidth)};
    const float addend = exists ? addend_part<Type>(biases, hidden, lora_b, item, place) : 0.0F;
    const float sum = reduce_sum<kSimdWidth>(sums[row] + addend);
    if (lane == 0U && exists) outputs[token * item.shape.rows + place.row] = Stored<Type>(nearest<Type>(sum));
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
