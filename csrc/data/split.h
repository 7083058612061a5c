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

// How many groups to hold out; fewer, once they reach so many tokens.
struct HeldOutLimit {
  std::uint64_t groups = 0;
  std::uint64_t tokens = 0;
};

class Split {
 public:
  // Holds out whole groups: of those given for evaluation if there are any, and else of the whole store. Groups with
  // equal tokens fall on one side. No seed enters the choice, so that runs on the same rows are scored on the same
  // rows.
  Split(const Store& store, HeldOutLimit limit);

  [[nodiscard]] std::size_t size(Part part) const;
  // The store's row. Throws std::out_of_range.
  [[nodiscard]] std::size_t row(Part part, std::size_t index) const;
  // The most inputs in a row.
  [[nodiscard]] std::size_t longest(Part part) const { return longest_[static_cast<std::size_t>(part)]; }
  [[nodiscard]] std::size_t held_out_groups() const { return held_out_groups_; }
  // Those given for evaluation that were passed over, as they are trained on too.
  [[nodiscard]] std::size_t repeated_groups() const { return repeated_groups_; }
  // Of the tokens, their masks and the split.
  [[nodiscard]] Digest fingerprint() const { return fingerprint_; }

 private:
  void sample_from_training(const Store& store, HeldOutLimit limit);
  void sample_from_evaluation(const Store& store, HeldOutLimit limit);
  void hold_out(const Store& store, std::span<const StoredRow> group);
  void measure(const Store& store);

  std::size_t training_rows_;  // which come first in the store, and of which some may be held out
  std::vector<std::size_t> held_out_;
  std::vector<std::size_t> trained_before_;  // for each held-out row among the training rows, in the store's order
  std::size_t held_out_groups_ = 0;
  std::size_t repeated_groups_ = 0;
  std::array<std::size_t, 2> longest_{};
  Digest fingerprint_;
};

}  // namespace tinsmith::data
