// How a tensor lies in its memory, and what a tape may assume of the tensors that it is given.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tinsmith::replay {

using Word = std::int64_t;
using Words = std::span<const Word>;

struct Layout {
  std::vector<Word> sizes;
  std::vector<Word> strides;

  // The elements from the first to the last, with the gaps between them.
  [[nodiscard]] Word span() const;

  [[nodiscard]] Word count() const;
  [[nodiscard]] bool is_contiguous() const;

  // The stride of an axis of one element means nothing.
  [[nodiscard]] bool matches(Words other_sizes, Words other_strides) const;
};

// A tensor at this moment.
struct Placed {
  Words sizes;
  Words strides;
  Word dtype = 0;
  Word device = 0;
  Word element_size = 1;
  std::uintptr_t storage = 0;  // an address, or on Metal a buffer's handle
  Word offset = 0;             // into the storage, in elements
};

// Equal for two lists if a tape that was recorded on one serves the other: they agree in layouts, dtypes and devices,
// in which tensors start at a multiple of 16 bytes, and in which overlap and by how much.
std::uint64_t fingerprint(std::span<const Placed> tensors);

}  // namespace tinsmith::replay
