// Dequantizes a tile of a weight into group memory, in two steps, so that other work hides the wait for its codes.
#pragma once

#include "gpu/kernels/matmul_tiles.h"

namespace tinsmith {
namespace TS_LANES {

// The part of a weight that a tile holds. Zeros follow its rows, and the weight's columns.
struct WeightPlace {
  u32 first_row;
  u32 rows;
  u32 first_column;
};

// What a thread dequantizes: spans of neighbours in a line, each within one block.
template <class Part, int Bits>
struct TileCodes {
  enum : int {
    kShare = Part::kLines * Part::kWidth / Part::kThreads,
    kSpan = kShare < int(kMatmulSpan) ? int(kShare) : int(kMatmulSpan),
    kSpans = kShare / kSpan,
    kBytes = kSpan * Bits / 8,
    kUnit = kBytes % 16 == 0 ? 2 : 1,  // a run of such elements is the widest load that fits
  };
  static_assert(Part::kWidth / kSpan % 2 == 0 && kBytes % 8 == 0, "spans come in pairs, and are whole loads");
  using Unit = typename Unsigned<kUnit>::Type;
  Registers<Unit, kBytes / kUnit> codes[kSpans];
  u32 grids[kSpans];
  u32 scales[kSpans];
};

// Two threads read neighbouring spans, and the next two the line below: then their stores meet in no bank.
template <class Part>
TS_FUNCTION u32 span_line(int span, u32 thread_index) {
  return (u32(span * Part::kThreads) + thread_index) / 2U % u32(Part::kLines);
}

template <class Part>
TS_FUNCTION u32 span_in_line(int span, u32 thread_index) {
  return (u32(span * Part::kThreads) + thread_index) / u32(2 * Part::kLines) * 2U + thread_index % 2U;
}

// The weight's width must be a multiple of kMatmulSpan.
template <class Part, int Bits>
TS_FUNCTION void read_codes(TS_THREAD TileCodes<Part, Bits>& read, const TS_DEVICE u32* quantized,
                            TS_CONSTANT QuantizedLayout& shape, WeightPlace place, u32 thread_index) {
  using Codes = TileCodes<Part, Bits>;
  TS_UNROLL
  for (int span = 0; span < Codes::kSpans; ++span) {
    const u32 line = span_line<Part>(span, thread_index);
    const u32 column = place.first_column + span_in_line<Part>(span, thread_index) * u32(Codes::kSpan);
    clear(read.codes[span]);
    read.grids[span] = 0U;  // which makes the factor zero
    read.scales[span] = 0U;
    if (line < place.rows && column < u32(shape.columns)) {
      const u64 weight = u64(place.first_row + line) * u32(shape.columns) + column;
      load_runs(read.codes[span],
                reinterpret_cast<const TS_DEVICE typename Codes::Unit*>(codes_at<Bits>(quantized, weight)), kRowRun);
      read.grids[span] = grid_at(quantized, shape, weight);
      read.scales[span] = scale_at(quantized, shape, weight);
    }
  }
}

template <class Part, int Bits>
TS_FUNCTION void dequantize_codes(TS_GROUP uint4* tile, const TS_THREAD TileCodes<Part, Bits>& read,
                                  TS_GROUP LevelTable& table, u32 thread_index) {
  using Codes = TileCodes<Part, Bits>;
  const int per_word = 32 / Bits;
  const int pair_words = Pair<Part::kType>::kWords;
  TS_UNROLL
  for (int span = 0; span < Codes::kSpans; ++span) {
    const float factor = block_factor<Bits>(read.grids[span], read.scales[span]);
    TS_GROUP uint4* target = tile + span_line<Part>(span, thread_index) * u32(Part::kLineChunks + 1) +
                             span_in_line<Part>(span, thread_index) * u32(Codes::kSpan / Part::kChunk);
    TS_UNROLL
    for (int chunk = 0; chunk < Codes::kSpan / Part::kChunk; ++chunk) {
      u32 words[4];
      TS_UNROLL
      for (int word = 0; word < 4; word += pair_words) {
        const int k = chunk * Part::kChunk + 2 * word / pair_words;
        const u32 codes = read.codes[span].words[k / per_word];
        const Pair<Part::kType> pair =
            rounded_pair<Part::kType>(level_in<Bits>(codes, u32(k % per_word), table) * factor,
                                      level_in<Bits>(codes, u32(k % per_word + 1), table) * factor);
        words[word] = pair.words[0];
        words[word + pair_words - 1] = pair.words[pair_words - 1];
      }
      const uint4 four = {words[0], words[1], words[2], words[3]};
      target[chunk] = four;
    }
  }
}

// The slow way, for any width.
template <class Part, int Bits>
TS_FUNCTION void dequantize_each(TS_GROUP uint4* tile, const TS_DEVICE u32* quantized,
                                 TS_CONSTANT QuantizedLayout& shape, WeightPlace place, TS_GROUP LevelTable& table,
                                 u32 thread_index) {
  TS_ROLLED
  for (u32 index = thread_index; index < u32(Part::kLines * Part::kWidth); index += u32(Part::kThreads)) {
    const u32 line = index / u32(Part::kWidth);
    const u32 across = index % u32(Part::kWidth);
    const u64 weight = u64(place.first_row + line) * shape.columns + place.first_column + across;
    const bool inside = line < place.rows && place.first_column + across < shape.columns;
    const u32 bits = inside ? nearest<Part::kType>(weight_at<Bits>(quantized, shape, weight, table)) : 0U;
    reinterpret_cast<TS_GROUP Stored<Part::kType>*>(tile)[line * u32(Part::kPitch) + across] =
        Stored<Part::kType>(bits);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
