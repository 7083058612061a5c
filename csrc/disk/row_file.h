// Single rows of matrices that lie in someone else's file, such as a model's embedding table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "disk/file.h"
#include "tinsmith/runtime.h"

namespace tinsmith::disk {

struct StoredRows {
  std::uint64_t offset = 0;  // of the first row in the file
  std::uint64_t count = 0;
  std::uint64_t bytes = 0;  // of one row
};

// It stays open, so its name may be deleted or given to another file. Nothing is mapped, since mapped pages count
// against the process. Reads go through the page cache, which keeps the common rows for as long as it has room.
class RowFile {
 public:
  RowFile(Descriptor descriptor, std::filesystem::path path);

  // Fills `into` with a row for each index. Many threads may call it at once.
  // Throws std::out_of_range for an index of no row, and std::runtime_error if the file has been written to since it
  // was opened.
  void gather(const StoredRows& rows, std::span<const std::int64_t> indices, std::span<std::byte> into,
              const ParallelFor& parallel_for) const;

 private:
  void announce(std::uint64_t offset, std::uint64_t bytes) const;
  void read(std::uint64_t offset, std::span<std::byte> into) const;

  Descriptor descriptor_;
  std::filesystem::path path_;
  Version opened_;
};

}  // namespace tinsmith::disk
