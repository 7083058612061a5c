#include "replay/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

namespace tinsmith::replay {
namespace {

constexpr std::uintptr_t kAlignment = 16;

Word span_of(Words sizes, Words strides) {
  Word last = 0;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return 0;
    last += (sizes[axis] - 1) * strides[axis];
  }
  return last + 1;
}

class Hash {
 public:
  template <class... Numbers>
  void add(Numbers... numbers) {
    (mix(static_cast<std::uint64_t>(numbers)), ...);
  }

  [[nodiscard]] std::uint64_t value() const { return state_; }

 private:
  void mix(std::uint64_t number) {
    state_ = (state_ ^ number) * 0x9e3779b97f4a7c15;
    state_ = (state_ ^ (state_ >> 32)) * 0xd6e8feb86659fd93 + 1;
  }

  std::uint64_t state_ = 1;
};

struct Extent {
  std::uintptr_t storage;
  Word first;  // bytes
  std::size_t index;
  Word end;

  bool operator<(const Extent& other) const {
    return std::tie(storage, first, index) < std::tie(other.storage, other.first, other.index);
  }
};

// The order of the storages in memory must not show, so the pairs' hashes are summed.
std::uint64_t overlaps(std::vector<Extent> extents) {
  std::sort(extents.begin(), extents.end());
  std::uint64_t sum = 0;
  for (auto one = extents.begin(); one != extents.end(); ++one) {
    for (auto other = one + 1; other != extents.end() && other->storage == one->storage && other->first < one->end;
         ++other) {
      Hash pair;
      pair.add(one->index, other->index, other->first - one->first);
      sum += pair.value();
    }
  }
  return sum;
}

}  // namespace

Word Layout::span() const { return span_of(sizes, strides); }

Word Layout::count() const { return std::accumulate(sizes.begin(), sizes.end(), Word{1}, std::multiplies()); }

bool Layout::is_contiguous() const {
  std::vector<Word> dense(sizes.size());
  std::exclusive_scan(sizes.rbegin(), sizes.rend(), dense.rbegin(), Word{1}, std::multiplies());
  return matches(sizes, dense);
}

bool Layout::matches(Words other_sizes, Words other_strides) const {
  if (!std::ranges::equal(sizes, other_sizes)) return false;
  if (std::ranges::count(sizes, 0) != 0) return true;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1 && strides[axis] != other_strides[axis]) return false;
  }
  return true;
}

std::uint64_t fingerprint(std::span<const Placed> tensors) {
  Hash hash;
  std::vector<Extent> extents;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Placed& tensor = tensors[index];
    const Word first = tensor.offset * tensor.element_size;
    const bool aligned = (tensor.storage | static_cast<std::uintptr_t>(first)) % kAlignment == 0;
    hash.add(tensor.dtype, tensor.device, aligned, tensor.sizes.size());
    for (std::size_t axis = 0; axis < tensor.sizes.size(); ++axis) hash.add(tensor.sizes[axis], tensor.strides[axis]);
    if (const Word span = span_of(tensor.sizes, tensor.strides); span != 0)
      extents.push_back({tensor.storage, first, index, first + span * tensor.element_size});
  }
  hash.add(overlaps(std::move(extents)));
  return hash.value();
}

}  // namespace tinsmith::replay
