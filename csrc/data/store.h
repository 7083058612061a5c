// A token store, mapped into memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string_view>

#include "data/file.h"
#include "data/sample.h"
#include "data/store_format.h"

namespace tinsmith::data {

// A token store that is cut short, altered, or of another version.
class UnusableStore : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Store {
 public:
  // Checks every byte. Throws UnusableStore.
  explicit Store(int file);

  [[nodiscard]] const StoreHeader& header() const { return header_; }
  [[nodiscard]] std::string_view summary() const { return summary_; }
  [[nodiscard]] std::span<const StoredRow> rows() const { return rows_; }
  [[nodiscard]] Sample sample(std::size_t row) const;
  [[nodiscard]] std::size_t length(std::size_t row) const { return sample(row).length(); }

  void release_pages() const { mapping_.release(); }

 private:
  Mapping mapping_;
  StoreHeader header_;
  std::span<const std::int32_t> tokens_;
  std::span<const StoredRow> rows_;
  std::string_view summary_;
};

}  // namespace tinsmith::data
