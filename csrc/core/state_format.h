// The shape of optimizer state at each width. docs/formats.md describes it in full; it is frozen as version 1.
#pragma once

#include "core/types.h"

namespace tinsmith {

// State is up to two arrays. At 16 and 32 bits they are the moments: Adam's two, or the one of the others. Quantized,
// the first holds the codes, padded to whole blocks, and the second holds the blocks' headers. At 0 bits there is none.
//
// A word of codes is one element's, with the first moment's in the upper half. But one moment at 4 bits has two
// elements in a byte, half a block apart: a lane on any back end then holds both.
template <int Bits, int Moments>
struct StateFormat {
  enum : int {
    kQuantized = Bits == 4 || Bits == 8 ? 1 : 0,
    kMoments = Moments,
    kBlock = Bits == 4 ? 128 : 256,
    kType = Bits == 16 ? kBFloat16 : kFloat32,
    kCodeBits = Bits == 4 ? 4 : 8,  // valid at every width, since MSL compiles both sides of a constant branch
    kPerWord = Bits * Moments == 4 ? 2 : 1,
    kHeaderWords = Moments == 2 ? 3 : 1,  // the first moment's unit (fp32), the second moment's origin and gap
  };
  using First = typename Unsigned<(Bits == 0 ? 4 : Bits <= 8 ? (Bits * Moments + 7) / 8 : Bits / 8)>::Type;
  using Second = typename Unsigned<(Bits == 16 ? 2 : 4)>::Type;
};

}  // namespace tinsmith
