// Divides a store's rows into those to train on and those held out. Only the latter are listed in memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "data/digest.h"
#include "data/store.h"

namespace tinsmith::data {

enum class Part : std::int32_t { kTrain, kHeldOut };

class Split {
 public:
  // Holds out whole groups, drawn from the whole store: a tenth of them, or fewer once they reach `held_out_tokens`.
  // No seed enters the draw, so that runs which differ in anything but data and row length are scored on the same rows.
  Split(const Store& store, std::uint64_t held_out_tokens);

  [[nodiscard]] std::size_t size(Part part) const;
  // The store's row. Throws std::out_of_range.
  [[nodiscard]] std::size_t row(Part part, std::size_t index) const;
  // The most inputs in a row.
  [[nodiscard]] std::size_t longest(Part part) const { return longest_[static_cast<std::size_t>(part)]; }
  // Of the tokens, their masks and the split.
  [[nodiscard]] Digest fingerprint() const { return fingerprint_; }

 private:
  void draw(const Store& store, std::uint64_t held_out_tokens);
  void measure(const Store& store);

  std::size_t rows_;
  std::vector<std::size_t> held_out_;
  std::vector<std::size_t> trained_before_;  // for each held-out row, in the store's order
  std::array<std::size_t, 2> longest_{};
  Digest fingerprint_;
};

}  // namespace tinsmith::data
