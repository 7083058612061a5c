// The types that both dialects of a block's matmul are written over.
#pragma once

#include "gpu/kernels/quantized_blocks.h"

namespace tinsmith {
namespace TS_LANES {

static_assert(kWeightBlock == 4U * 2U * kRowRun, "a quarter of a block is two runs");

// The codes of a quarter of a block.
template <int Bits>
struct Quarter {
  using Unit = typename Unsigned<Bits / 4>::Type;  // a run of these is one load
  Registers<Unit, kRun> codes;
};

// Where a run of inputs lies, among a fragment's tokens and a block's columns.
struct InputRun {
  u32 token;
  u32 column;
};

// Of the k-th weight.
template <int Bits>
TS_FUNCTION float level_at(const TS_THREAD Quarter<Bits>& quarter, int k, TS_GROUP LevelTable& table) {
  const int per_word = 32 / Bits;
  return level_in<Bits>(quarter.codes.words[k / per_word], u32(k % per_word), table);
}

}  // namespace TS_LANES
}  // namespace tinsmith
