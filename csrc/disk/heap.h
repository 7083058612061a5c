// Hands out stretches of a file as mapped memory, so that state on disk can be read and written like any other.
//
// Steps never touch the mapping; they go through a Stream. The system keeps the two views of the file coherent.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "disk/file.h"

namespace tinsmith::disk {

// A stretch of the file. Both numbers are multiples of alignment().
struct Range {
  std::uint64_t offset;
  std::size_t bytes;

  bool operator==(const Range&) const = default;
};

// An optimizer asks for the same sizes again and again, so a stretch is never split or joined. Safe for many threads.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  explicit Heap(std::shared_ptr<File> file) : file_(std::move(file)) {}
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap();

  // Takes disk space now for later allocations of these sizes.
  void reserve(std::span<const std::size_t> sizes);

  // Zeros. The stretch is free again once the last copy of the pointer has gone, and until then the heap lives on.
  std::shared_ptr<std::byte> allocate(std::size_t bytes);

  [[nodiscard]] bool contains(const void* address) const;
  // Where these bytes of an allocation lie in the file. Throws std::invalid_argument unless they start on a page.
  [[nodiscard]] Range range_of(const void* address, std::size_t bytes) const;

  // Takes the pages that have been touched out of the process's resident memory. No byte changes.
  void unmap_pages() const;
  // Also writes them out, and takes them out of the page cache.
  void settle() const;

 private:
  struct Mapping {
    std::byte* address;
    Range range;
  };
  struct Stretch {
    std::byte* address;
    bool zero;
  };

  std::byte* extend(std::size_t bytes);
  [[nodiscard]] std::vector<Mapping> mappings() const;

  std::shared_ptr<File> file_;
  mutable std::mutex mappings_mutex_;
  std::map<const void*, Mapping> mappings_;  // by their ends
  std::mutex free_mutex_;
  std::multimap<std::size_t, Stretch> free_;
};

}  // namespace tinsmith::disk
