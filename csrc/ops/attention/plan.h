// The sizes of attention's tiles on each kind of GPU, its grid, and its slices.
#pragma once

#include <array>

#include "core/attention.h"
#include "dispatch/target.h"

namespace tinsmith::ops {

enum class AttentionPass { kForward, kDecoding, kBackwardQueries, kBackwardKeys };

inline constexpr int kWidestHead = 512;
inline constexpr std::array kPaddedWidths = {64, 128, 256, kWidestHead};

// gpu/kernels/attention_tiles.h and attention_team.h have the form that these are the sizes of.
struct AttentionSizes {
  int width;   // to which heads are padded
  int teams;   // of SIMD groups; each owns kSimdRows rows
  int tile;    // streamed rows in group memory
  int step;    // streamed rows whose scores are in registers
  int stages;  // with two, a tile is fetched while the one before it is used
  int part;    // of each fold, that a member sums. If a team leaves columns, other groups score again for them.
  int resident_groups;  // as in Kernel
  int shares = 1;       // into which a team's members divide the width of the own rows
  int sides = 1;        // with two, a member of a backward pass holds only one of the own tensors
  int folds = 1;        // in which the width passes through group memory

  [[nodiscard]] int rows() const { return teams * kSimdRows; }
  [[nodiscard]] int simd_groups() const { return teams * shares * sides; }
  // The columns of each fold of a result that a group sums.
  [[nodiscard]] int summed(AttentionPass pass) const {
    return part * shares * (pass == AttentionPass::kBackwardKeys ? 1 : sides);
  }
  [[nodiscard]] u32 scratch_bytes(AttentionPass pass, int type) const;
};

// Queries; or two of queries, keys, values and the output's gradient.
int own_tensors(AttentionPass pass);

AttentionSizes attention_sizes(AttentionPass pass, int type, int width, Dialect tuning);

// Into how many splits decoding cuts the keys. Zero if the call has queries enough for the forward pass.
int attention_splits(const AttentionShared& shared);

// Fills in the grid, and returns how many groups it has. The splits of the pass that owns keys are the caller's.
u32 lay_out_grid(AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, Dialect tuning);

struct AttentionSlice {
  AttentionItem item;
  u32 groups;
  u32 next;  // where the next slice starts, or zero after the last
};

// The slice at `start`, in a grid of `groups`: one group at least, and about `operations` at most, unless that is zero.
//
// The host does not read segments, so a slice must allow for one sample that fills the row. Short samples would then
// trickle through in slices too small to fill the GPU. So a long packed call goes over the grid twice: in large slices,
// where only groups that see little do their work, and then in cautious ones, where the others do.
AttentionSlice slice_at(const AttentionShared& shared, AttentionPass pass, const AttentionSizes& sizes, u32 groups,
                        u32 start, u64 operations);

inline constexpr u32 kMostSliceGroups = 1U << 22;

}  // namespace tinsmith::ops
