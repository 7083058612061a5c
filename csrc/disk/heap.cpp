#include "disk/heap.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>

namespace tinsmith::disk {

Heap::~Heap() {
  for (const auto& [end, mapping] : mappings_) munmap(mapping.address, mapping.range.bytes);
}

std::byte* Heap::extend(std::size_t bytes) {
  const std::scoped_lock lock(mappings_mutex_);
  const std::uint64_t offset = file_->grow(bytes);
  void* const mapped =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_->descriptor(), static_cast<off_t>(offset));
  if (mapped == MAP_FAILED) fail("map", file_->path(), errno);
  auto* const address = static_cast<std::byte*>(mapped);
  mappings_.emplace(address + bytes, Mapping{address, {offset, bytes}});
  return address;
}

void Heap::reserve(std::span<const std::size_t> sizes) {
  std::size_t total = 0;
  for (const std::size_t bytes : sizes) total += aligned(bytes);
  if (total == 0) return;
  std::byte* next = extend(total);
  const std::scoped_lock lock(free_mutex_);
  for (const std::size_t bytes : sizes) {
    if (bytes > 0) free_.emplace(aligned(bytes), Stretch{next, true});
    next += aligned(bytes);
  }
}

std::shared_ptr<std::byte> Heap::allocate(std::size_t bytes) {
  const std::size_t size = aligned(std::max<std::size_t>(bytes, 1));
  Stretch stretch{nullptr, true};
  {
    const std::scoped_lock lock(free_mutex_);
    if (const auto found = free_.lower_bound(size); found != free_.end() && found->first == size) {
      stretch = free_.extract(found).mapped();
    }
  }
  const auto give_back = [heap = shared_from_this(), size](std::byte* address) {
    const std::scoped_lock lock(heap->free_mutex_);
    heap->free_.emplace(size, Stretch{address, false});
  };
  std::shared_ptr<std::byte> memory(stretch.address != nullptr ? stretch.address : extend(size), give_back);
  if (!stretch.zero) file_->write_zeros(range_of(memory.get(), size).offset, size);
  return memory;
}

bool Heap::contains(const void* address) const {
  const std::scoped_lock lock(mappings_mutex_);
  const auto found = mappings_.upper_bound(address);
  return found != mappings_.end() && !mappings_.key_comp()(address, found->second.address);
}

Range Heap::range_of(const void* address, std::size_t bytes) const {
  if (contains(address)) {
    const std::scoped_lock lock(mappings_mutex_);
    const Mapping& mapping = mappings_.upper_bound(address)->second;
    const auto within = static_cast<std::size_t>(static_cast<const std::byte*>(address) - mapping.address);
    if (within % alignment() == 0 && bytes <= mapping.range.bytes - within) {
      return {mapping.range.offset + within, aligned(bytes)};
    }
  }
  throw std::invalid_argument("tinsmith: offloaded state must start on a page of its own file, and end inside it");
}

std::vector<Heap::Mapping> Heap::mappings() const {
  const std::scoped_lock lock(mappings_mutex_);
  std::vector<Mapping> all;
  all.reserve(mappings_.size());
  for (const auto& [end, mapping] : mappings_) all.push_back(mapping);
  return all;
}

void Heap::unmap_pages() const {
  for (const Mapping& mapping : mappings()) madvise(mapping.address, mapping.range.bytes, MADV_DONTNEED);
}

void Heap::settle() const {
  for (const Mapping& mapping : mappings()) {
    if (msync(mapping.address, mapping.range.bytes, MS_SYNC) != 0) fail("write", file_->path(), errno);
    msync(mapping.address, mapping.range.bytes, MS_SYNC | MS_INVALIDATE);  // what drops cached pages on macOS
    madvise(mapping.address, mapping.range.bytes, MADV_DONTNEED);
    file_->drop_cached(mapping.range.offset, mapping.range.bytes);
  }
}

}  // namespace tinsmith::disk
