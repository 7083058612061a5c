// The tiles of attention, and their one matmul.
//
// A tile's rows (cpu/attention_work.h) lie across the lanes. A softmax then needs no sum across lanes, and keys and
// values are read as they are stored, an element at a time.
#pragma once

#include "cpu/kernels/rows.h"

#include "cpu/attention_work.h"

namespace tinsmith::TS_LANES {

inline constexpr u64 kTileVectors = 2;
inline constexpr u64 kTileRows = kTileVectors * kWidth;
inline constexpr u64 kTileKeys = cpu::kTileKeys;
inline constexpr u64 kMatmulRows = kWidth == 8 ? 4 : 8;  // AVX2 has half the registers of AVX-512 and NEON
static_assert(cpu::kMostTileRows % kTileRows == 0);

struct Factor {
  const float* elements;
  u64 row_stride;
  u64 depth_stride;
};

// target[row] (+)= the sum over k of left[row][k] right[k], for kTileRows columns and whole blocks of kMatmulRows
// rows.
template <bool Adds>
void multiply(float* target, u64 target_stride, Factor left, const float* right, u64 right_stride, u64 rows,
              u64 depth) {
  for (u64 first = 0; first < rows; first += kMatmulRows) {
    F32 sums[kMatmulRows][kTileVectors] = {};
    for (u64 k = 0; k < depth; ++k) {
      const float* const column = left.elements + first * left.row_stride + k * left.depth_stride;
      TS_UNROLL
      for (u64 row = 0; row < kMatmulRows; ++row) {
        const F32 element = splat(column[row * left.row_stride]);
        TS_UNROLL
        for (u64 vector = 0; vector < kTileVectors; ++vector) {
          sums[row][vector] = fused(element, read<F32>(right + k * right_stride + vector * kWidth), sums[row][vector]);
        }
      }
    }
    TS_UNROLL
    for (u64 row = 0; row < kMatmulRows; ++row) {
      TS_UNROLL
      for (u64 vector = 0; vector < kTileVectors; ++vector) {
        float* const place = target + (first + row) * target_stride + vector * kWidth;
        write(place, Adds ? read<F32>(place) + sums[row][vector] : sums[row][vector]);
      }
    }
  }
}

// One token of one head.
struct HeadRow {
  u64 batch;
  u64 head;
  u64 row;

  [[nodiscard]] u64 offset(const HeadStrides& strides) const {
    return batch * strides.batch + head * strides.head + row * strides.row;
  }
};

// Zeros follow, to the end of the last vector.
inline void read_row(float* target, const void* tensor, int type, u64 offset, u64 width) {
  with_type(type, [&]<int Type>() {
    const auto* const source = static_cast<const Stored<Type>*>(tensor) + offset;
    each_stretch(width,
                 [&](u64 at, u64 count) TS_INLINED { write(target + at, read_values<Type>(source + at, count)); });
  });
}

inline void write_row(void* tensor, int type, u64 offset, const float* source, u64 width) {
  with_type(type, [&]<int Type>() {
    auto* const target = static_cast<Stored<Type>*>(tensor) + offset;
    each_stretch(width,
                 [&](u64 at, u64 count) TS_INLINED { write_values<Type>(target + at, count, read<F32>(source + at)); });
  });
}

inline void clear(float* elements, u64 count) { std::memset(elements, 0, count * sizeof *elements); }

// From [row][channel] to [channel][row].
inline void transpose(float* across, const float* rows, u64 stride, u64 width) {
  for (u64 channel = 0; channel < width; ++channel) {
    for (u64 row = 0; row < kTileRows; ++row) across[channel * kTileRows + row] = rows[row * stride + channel];
  }
}

}  // namespace tinsmith::TS_LANES
