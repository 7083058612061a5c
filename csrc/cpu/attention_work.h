// How attention's work is cut up for a CPU's threads.
//
// The rows of a key head are its queries, each with all the heads of its group. They are cut into tiles, and the
// tiles are dealt out to a few parts in turn, so that the parts cost the same under a causal mask. An item of work is
// one part of one key head.
#pragma once

#include "core/attention.h"

namespace tinsmith::cpu {

inline constexpr int kMostTileRows = 32;
inline constexpr int kTileKeys = 64;
inline constexpr int kMostWidth = 512;

struct AttentionWork {
  AttentionOperands call;
  AttentionGradients gradients;  // only for the backward pass, as the rest is
  int parts = 1;
  // Each item sums dK and dV apart: `sum_keys` rows, in which dV starts at `value_column`. The space past the last key
  // and the last channel lets a matmul write whole blocks.
  float* sums = nullptr;
  u64 sum_keys = 0;
  u64 sum_width = 0;
  u64 value_column = 0;
};

// One thread's tiles, in fp32.
struct alignas(64) AttentionScratch {
  using Rows = float[kMostTileRows * kMostWidth];
  using Keys = float[kTileKeys * kMostWidth];
  using Scores = float[kTileKeys * kMostTileRows];

  Rows query, grad_output;                       // [row][channel]
  Rows query_across, grad_output_across, total;  // [channel][row]; the total is the output, or dQ
  Keys key, value;                               // [key][channel]
  Scores scores, slopes;                         // [key][row]
};

// What the kernel takes. The last pass adds up the parts and writes dK and dV; its items are the key heads.
struct AttentionTask {
  enum class Pass { kForward, kBackward, kSums } pass;
  const AttentionWork* work;
  AttentionScratch* scratch;  // null in the last pass
};

}  // namespace tinsmith::cpu
