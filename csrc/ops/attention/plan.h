// The sizes of attention's tiles on each kind of GPU, its grid, and its slices.
#pragma once

#include "core/attention.h"
#include "dispatch/target.h"

namespace tinsmith::ops {

enum class AttentionPass { kForward, kDecoding, kBackwardQueries, kBackwardKeys };

inline constexpr int kWidestHead = 256;

// gpu/kernels/attention_tiles.h has the form that these are the sizes of.
struct AttentionSizes {
  int width;            // to which heads are padded: 64, 128 or 256
  int simd_groups;      // each owns kSimdRows rows
  int tile;             // streamed rows in group memory
  int step;             // streamed rows whose scores are in registers
  int stages;           // with two, a tile is fetched while the one before it is used
  int part;             // of the width, that a group sums; each part computes the scores again
  int resident_groups;  // as in Kernel

  [[nodiscard]] int rows() const { return simd_groups * kSimdRows; }
  [[nodiscard]] u32 scratch_bytes(int type) const;
};

AttentionSizes attention_sizes(AttentionPass pass, int type, int width, Dialect tuning);

// Into how many splits decoding cuts the keys. Zero if the call has queries enough for the forward pass.
int attention_splits(const AttentionShared& shared);

// Fills in the grid, and returns how many groups it has.
u32 lay_out_grid(AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, Dialect tuning);

// The group after the last of the slice that starts at `first`: one group at least, and about `operations` at most.
u32 slice_end(const AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, u32 first,
              u64 operations);

// Of a slice on Metal: 35 ms at an M1's 2 TFLOP/s.
inline constexpr u64 kSliceOperations = u64{1} << 36;
inline constexpr u32 kMostSliceGroups = 1U << 22;

}  // namespace tinsmith::ops
