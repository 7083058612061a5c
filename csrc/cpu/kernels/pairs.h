// Narrow elements as lanes hold them when each lane has two neighbours: vector 2n is the even elements of the n-th
// stretch of words, and vector 2n + 1 the odd ones. No element then crosses lanes on its way in or out.
#pragma once

#include "cpu/kernels/lanes.h"

#include "core/formats.h"

namespace tinsmith::TS_LANES {

template <class Element>
struct Pairs {
  TS_FUNCTION Pairs(Element* first) : elements(first) {}

  Element* elements;
  U32 even{};  // waits for its odd neighbours, so vectors must be put in order
};

// One element of each word.
struct HalfWords {
  U32 words;
  bool odd;

  TS_FUNCTION operator U32() const { return odd ? words >> 16 : words & 0xffffU; }
};

// GCC 12 would shift an odd element down and up again.
template <int Type>
TS_FUNCTION F32 widen(HalfWords half) {
  if (Type != kBFloat16) return widen<Type>(static_cast<U32>(half));
  return as_float(half.odd ? half.words & 0xffff0000U : half.words << 16);
}

template <class Element>
TS_FUNCTION HalfWords get(const Pairs<Element>& pairs, int k) {
  prefetch_after(pairs.elements, k);
  return {read<U32>(pairs.elements + static_cast<std::ptrdiff_t>(k - k % 2) * kWidth), k % 2 != 0};
}

TS_FUNCTION void put(Pairs<u16>& pairs, int k, U32 bits) {
  if (k % 2 == 0) {
    pairs.even = bits;
  } else {
    write(pairs.elements + static_cast<std::ptrdiff_t>(k - 1) * kWidth, pairs.even | bits << 16);
  }
}

}  // namespace tinsmith::TS_LANES
