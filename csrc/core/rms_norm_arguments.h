// The scalars of a root-mean-square normalisation.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR int kNormRuns = 4;  // of a row, that a GPU thread holds

// The rows are cut into bands. The backward pass sums the weight's gradient over each band by itself, so no sum is
// shared between threads, and the result does not depend on their number.
struct RmsNormShared {
  u64 rows;
  u64 input_stride;  // from row to row; the output is contiguous
  u64 gradient_stride;
  u32 width;
  u32 band_rows;
  float eps;
  float offset;
  u32 sums_wanted;
  u32 padding;
};

// On a GPU a group does a band, and some of its threads a row. A row too wide for its registers is cut into tiles.
struct RmsNormItem {
  RowSlice bands;
  u32 row_threads;  // a power of two
  u32 tiles;
};

}  // namespace tinsmith
