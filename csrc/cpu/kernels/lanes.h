// The lanes of the instruction set that this file is being compiled for, and memory as they see it.
//
// Everything in this folder is compiled once per instruction set, with TS_LANES and TS_LANES_HEADER set by the build.
// It must call no inline function from outside its own namespace: the linker would keep a single copy of that, and
// perhaps one with instructions that the processor lacks.
#pragma once

#include TS_LANES_HEADER

#include "core/layout.h"
#include "cpu/kernel.h"

namespace tinsmith::TS_LANES {

inline constexpr std::size_t kCacheLine = 64;
inline constexpr std::size_t kPrefetchBytes = 2048;

// A block is read in one burst and then worked on, which leaves the processor's own prefetcher idle for most of the
// time; so each line that is read asks for one of a later block. In a rolled loop, asking costs less than a branch.
template <class Element>
TS_FUNCTION void prefetch_after(const Element* elements, int k) {
  const std::size_t index = static_cast<std::size_t>(k) * kWidth;
  if (!__builtin_constant_p(k) || index * sizeof(Element) % kCacheLine == 0)
    __builtin_prefetch(elements + index + kPrefetchBytes / sizeof(Element));
}

// The k-th vector of a contiguous block.
template <class Element>
TS_FUNCTION U32 get(const Element* elements, int k) {
  prefetch_after(elements, k);
  return load(elements + static_cast<std::ptrdiff_t>(k) * kWidth);
}

template <class Element>
TS_FUNCTION void put(Element* elements, int k, U32 bits) {
  store(elements + static_cast<std::ptrdiff_t>(k) * kWidth, bits);
}

// Copies `count` elements, from row-major index `start`, out of a tensor of any layout.
template <class Element>
void gather(Element* target, const Element* tensor, const Layout& layout, u64 start, u64 count) {
  for (u64 i = 0; i < count; ++i) write(target + i, read<Element>(tensor + offset_of(layout, start + i)));
}

template <class Element>
void scatter(Element* tensor, const Layout& layout, u64 start, const Element* source, u64 count) {
  for (u64 i = 0; i < count; ++i) write(tensor + offset_of(layout, start + i), read<Element>(source + i));
}

}  // namespace tinsmith::TS_LANES
