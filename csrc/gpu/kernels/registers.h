// Elements that a thread holds in registers, laid out as they are in memory, and the two ways to move them.
//
// A thread's elements lie in runs of kRun neighbours, `stride` elements apart, so that a SIMD group's accesses are
// adjacent. Whole, aligned runs move in 16-byte accesses; anything else moves one element at a time.
#pragma once

#include "core/layout.h"
#include "gpu/kernels/lanes.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR int kRun = 8;

template <class Element, int Count>
struct Registers {
  enum : int { kBits = 8 * int(sizeof(Element)), kPerWord = 32 / kBits, kWords = Count / kPerWord };
  u32 words[kWords];
};

template <class Element>
TS_FUNCTION u32 element_mask() {
  return 0xffffffffU >> (32 - 8 * int(sizeof(Element)));
}

// `k` must be known at compile time once loops are unrolled, or the words leave the registers.
template <class Element, int Count>
TS_FUNCTION u32 get(const TS_THREAD Registers<Element, Count>& registers, int k) {
  using Shape = Registers<Element, Count>;
  return registers.words[k / Shape::kPerWord] >> (k % Shape::kPerWord * Shape::kBits) & element_mask<Element>();
}

template <class Element, int Count>
TS_FUNCTION void put(TS_THREAD Registers<Element, Count>& registers, int k, u32 bits) {
  using Shape = Registers<Element, Count>;
  const int shift = k % Shape::kPerWord * Shape::kBits;
  const u32 others = registers.words[k / Shape::kPerWord] & ~(element_mask<Element>() << shift);
  registers.words[k / Shape::kPerWord] = others | bits << shift;
}

template <class Element, int Count>
TS_FUNCTION void clear(TS_THREAD Registers<Element, Count>& registers) {
  TS_UNROLL
  for (int word = 0; word < Registers<Element, Count>::kWords; ++word) registers.words[word] = 0U;
}

template <class Element, int Count>
TS_FUNCTION void load_runs(TS_THREAD Registers<Element, Count>& registers, const TS_DEVICE Element* source,
                           u32 stride) {
  const int run_words = kRun / Registers<Element, Count>::kPerWord;
  TS_UNROLL
  for (int word = 0; word < Registers<Element, Count>::kWords; word += run_words < 4 ? 2 : 4) {
    const TS_DEVICE Element* run = source + u32(word / run_words) * stride;
    if (run_words < 4) {
      const uint2 pair = *reinterpret_cast<const TS_DEVICE uint2*>(run);
      registers.words[word] = pair.x;
      registers.words[word + 1] = pair.y;
    } else {
      const uint4 four = reinterpret_cast<const TS_DEVICE uint4*>(run)[word % run_words / 4];
      registers.words[word] = four.x;
      registers.words[word + 1] = four.y;
      registers.words[word + 2] = four.z;
      registers.words[word + 3] = four.w;
    }
  }
}

template <class Element, int Count>
TS_FUNCTION void store_runs(TS_DEVICE Element* target, u32 stride,
                            const TS_THREAD Registers<Element, Count>& registers) {
  const int run_words = kRun / Registers<Element, Count>::kPerWord;
  TS_UNROLL
  for (int word = 0; word < Registers<Element, Count>::kWords; word += run_words < 4 ? 2 : 4) {
    TS_DEVICE Element* run = target + u32(word / run_words) * stride;
    if (run_words < 4) {
      const uint2 pair = {registers.words[word], registers.words[word + 1]};
      *reinterpret_cast<TS_DEVICE uint2*>(run) = pair;
    } else {
      const uint4 four = {registers.words[word], registers.words[word + 1], registers.words[word + 2],
                          registers.words[word + 3]};
      reinterpret_cast<TS_DEVICE uint4*>(run)[word % run_words / 4] = four;
    }
  }
}

// Drops element 0, moves the others down and appends `bits`. With it a loop that is not unrolled can visit every
// element, and the slow paths stay small.
template <class Element, int Count>
TS_FUNCTION void shift_in(TS_THREAD Registers<Element, Count>& registers, u32 bits) {
  using Shape = Registers<Element, Count>;
  TS_UNROLL
  for (int word = 0; word < Shape::kWords; ++word) {
    const u32 above = word + 1 < Shape::kWords ? registers.words[(word + 1) % Shape::kWords] : bits;
    registers.words[word] = u32((u64(above) << 32 | u64(registers.words[word])) >> int(Shape::kBits));
  }
}

// Which of a tensor's elements a thread holds.
struct Share {
  u64 first;  // the row-major index of its first element
  u64 count;  // the whole tensor's elements
  u32 stride;
};

TS_FUNCTION u64 index_in(Share share, int k) { return share.first + u32(k / kRun) * share.stride + u32(k % kRun); }

// Past the tensor's end, its last element repeats.
template <class Element, int Count>
TS_FUNCTION void gather(TS_THREAD Registers<Element, Count>& registers, const TS_DEVICE Element* tensor,
                        TS_CONSTANT Layout& layout, Share share) {
  TS_ROLLED
  for (int k = 0; k < Count; ++k) {
    const u64 index = index_in(share, k);
    shift_in(registers, u32(tensor[offset_of(layout, index < share.count ? index : share.count - 1)]));
  }
}

template <class Element, int Count>
TS_FUNCTION void scatter(TS_DEVICE Element* tensor, TS_CONSTANT Layout& layout, Share share,
                         Registers<Element, Count> registers) {
  TS_ROLLED
  for (int k = 0; k < Count; ++k) {
    const u64 index = index_in(share, k);
    if (index < share.count) tensor[offset_of(layout, index)] = Element(get(registers, 0));
    shift_in(registers, 0U);
  }
}

}  // namespace TS_LANES
}  // namespace tinsmith
