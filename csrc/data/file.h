// Files by their descriptors, which the caller opens and closes. Failures throw std::system_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "data/digest.h"

namespace tinsmith::data {

using Bytes = std::span<const std::byte>;

void write_at(int file, std::uint64_t offset, Bytes bytes);

// Shows the bytes from `offset` to the end, in blocks that are multiples of 8 but for the last.
void for_each_block(int file, std::uint64_t offset, const std::function<void(Bytes)>& visit);

// Writes one after another, through a buffer.
class Appender {
 public:
  Appender(int file, std::uint64_t offset) : file_(file), offset_(offset) {}

  void append(Bytes bytes);
  // Pads with zeros to a multiple of 8 bytes.
  void align();
  void flush();
  [[nodiscard]] int file() const { return file_; }

 private:
  int file_;
  std::uint64_t offset_;
  std::vector<std::byte> buffer_;
};

// A whole file, read-only. It outlives the descriptor, and the file's name.
class Mapping {
 public:
  explicit Mapping(int file);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] Bytes bytes() const { return {static_cast<const std::byte*>(address_), size_}; }
  // Hands the pages read so far back to the system's cache, so that they stop counting as this process's memory.
  void release() const;

 private:
  void* address_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace tinsmith::data
