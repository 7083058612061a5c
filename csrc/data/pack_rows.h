// Sequence packing: lays the samples of a batch end to end in as few places as it can, and cuts none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "data/sample.h"

namespace tinsmith::data {

inline constexpr std::int64_t kIgnoredTarget = -100;

struct RowPlan {
  std::size_t rows = 0;
  std::size_t width = 0;
  std::vector<std::size_t> starts;  // of each sample, in the flattened rows

  [[nodiscard]] std::size_t places() const { return rows * width; }
};

// How far apart the sizes are that rows are padded to.
struct Grain {
  std::int64_t smallest_step;
  std::int64_t sizes_per_doubling;
};

// 16, 32 ... 128, 160 ... 256, 320 ...: MPS keeps a compiled graph for each shape, and cuDNN a plan.
inline constexpr Grain kCoarseGrain{16, 4};
// 8, 16 ... 256, 272 ...: on a CPU, padding costs more than a new shape.
inline constexpr Grain kFineGrain{8, 16};

std::int64_t padded_size(std::int64_t size, Grain grain = kCoarseGrain);
// Those sizes below `max_length`, and `max_length` itself.
std::vector<std::int64_t> row_widths(std::int64_t max_length, Grain grain = kCoarseGrain);

// First fit, longest first, at whichever of `widths` leaves the least padding; among equals, at the narrowest.
// Throws std::invalid_argument if a sample has under two tokens, or fits none of the widths.
RowPlan plan_rows(std::span<const Sample> samples, std::span<const std::int64_t> widths);

// A row for each sample, in order, at the narrowest width that holds them. Throws likewise.
RowPlan plan_padded_rows(std::span<const Sample> samples, std::span<const std::int64_t> widths);

// Each holds plan.places() values.
struct PackedRows {
  std::span<std::int64_t> inputs;
  std::span<std::int64_t> targets;
  std::span<std::int64_t> positions;
};

// Positions start again at each sample. Padding counts on from the last sample, which cannot see it.
void fill_rows(std::span<const Sample> samples, const RowPlan& plan, const PackedRows& rows);

struct ChosenTargets {
  std::size_t count = 0;             // of those that are not ignored
  std::vector<std::int64_t> places;  // theirs, and then those of ignored ones, up to a padded size
  std::vector<std::int64_t> labels;  // the target at each of `places`
};

// Where the loss needs logits. This is found on the host, which would have to wait for a device to tell it the size.
ChosenTargets choose_targets(std::span<const std::int64_t> targets, Grain grain = kCoarseGrain);

}  // namespace tinsmith::data
