// The types that both dialects of the matmul are written over.
#pragma once

#include "gpu/kernels/lanes.h"
// These are written over the lanes above.
#include "core/exponential.h"
#include "core/nearest.h"

namespace tinsmith {
namespace TS_LANES {

// A lane's share of 16 rows and 8 columns: two neighbours in the upper fragment, and two in the lower.
struct Fragments {
  float at[2][2];
};

// Two neighbouring elements, as they are stored.
template <int Type>
struct Pair {
  enum : int { kWords = Type == kFloat32 ? 2 : 1, kSide = 16 / kWords };
  u32 words[kWords];
};

template <int Type>
TS_FUNCTION Pair<Type> load_pair(const TS_DEVICE Stored<Type>* source, bool wanted) {
  Pair<Type> pair = {};
  if (wanted && Type == kFloat32) {
    const uint2 both = *reinterpret_cast<const TS_DEVICE uint2*>(source);
    pair.words[0] = both.x;
    pair.words[Pair<Type>::kWords - 1] = both.y;
  } else if (wanted) {
    pair.words[0] = *reinterpret_cast<const TS_DEVICE u32*>(source);
  }
  return pair;
}

template <int Type>
TS_FUNCTION void store_pair(TS_DEVICE Stored<Type>* target, Pair<Type> pair) {
  if (Type == kFloat32) {
    const uint2 both = {pair.words[0], pair.words[Pair<Type>::kWords - 1]};
    *reinterpret_cast<TS_DEVICE uint2*>(target) = both;
  } else {
    *reinterpret_cast<TS_DEVICE u32*>(target) = pair.words[0];
  }
}

// The bits of element 0 or 1.
template <int Type>
TS_FUNCTION u32 bits_in(Pair<Type> pair, int which) {
  if (Type == kFloat32) return pair.words[which % Pair<Type>::kWords];
  return which == 0 ? pair.words[0] & 0xffffU : pair.words[0] >> 16;
}

}  // namespace TS_LANES
}  // namespace tinsmith
