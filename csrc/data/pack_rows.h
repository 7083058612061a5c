// Sequence packing: lays the samples of a batch end to end in as few places as it can, and cuts none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tinsmith::data {

inline constexpr std::int64_t kIgnoredTarget = -100;

// A token is marked by its sign: one whose prediction carries no loss is stored as its complement.
constexpr std::int32_t untrained(std::int32_t token) { return ~token; }
constexpr bool is_trained(std::int32_t marked) { return marked >= 0; }
constexpr std::int32_t token_of(std::int32_t marked) { return is_trained(marked) ? marked : ~marked; }

// Its inputs are all its tokens but the last, and its targets all but the first.
struct Sample {
  std::span<const std::int32_t> tokens;  // marked

  [[nodiscard]] std::size_t length() const { return tokens.size() - 1; }
};

struct RowPlan {
  std::size_t rows = 0;
  std::size_t width = 0;
  std::vector<std::size_t> starts;  // of each sample, in the flattened rows

  [[nodiscard]] std::size_t places() const { return rows * width; }
};

// Rounds up to one of few sizes (16, 32 ... 128, 160 ... 256, 320 ...): MPS keeps a compiled graph for each shape.
std::int64_t padded_size(std::int64_t size);
// Those sizes below `max_length`, and `max_length` itself.
std::vector<std::int64_t> row_widths(std::int64_t max_length);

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

}  // namespace tinsmith::data
