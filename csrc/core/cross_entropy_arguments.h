// The scalars of a cross-entropy over one chunk of logits.
#pragma once

#include "core/rows.h"

namespace tinsmith {

// Targets are int64, read as unsigned: a negative one is then outside the vocabulary.
struct CrossEntropyShared {
  u64 ignored;
  u32 vocab_size;
  u32 biased;
  u32 backward;
  float scale;
  float cap;  // 0 for none
  float inverse_cap;
};

}  // namespace tinsmith
