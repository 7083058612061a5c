#include "data/pack_rows.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace tinsmith::data {
namespace {

RowPlan first_fit(std::span<const Sample> samples, std::span<const std::size_t> order, std::size_t width) {
  RowPlan plan{.rows = 0, .width = width, .starts = std::vector<std::size_t>(samples.size())};
  std::vector<std::size_t> used;
  for (const std::size_t index : order) {
    const std::size_t length = samples[index].length();
    const auto fitting = std::ranges::find_if(used, [&](std::size_t taken) { return taken + length <= width; });
    const auto row = static_cast<std::size_t>(fitting - used.begin());
    if (row == used.size()) used.push_back(0);
    plan.starts[index] = row * width + used[row];
    used[row] += length;
  }
  plan.rows = used.size();
  return plan;
}

std::size_t checked_longest(std::span<const Sample> samples, std::span<const std::int64_t> widths) {
  std::size_t longest = 0;
  for (const Sample& sample : samples) {
    if (sample.tokens.size() < 2) throw std::invalid_argument("tinsmith pack_rows: a sample needs two tokens or more");
    longest = std::max(longest, sample.length());
  }
  if (widths.empty() || std::cmp_less(std::ranges::max(widths), longest)) {
    throw std::invalid_argument("tinsmith pack_rows: a sample is longer than the widest row");
  }
  return longest;
}

}  // namespace

std::int64_t padded_size(std::int64_t size, Grain grain) {
  const auto power_below =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(std::max<std::int64_t>(size - 1, 0))));
  const std::int64_t step = std::max(grain.smallest_step, power_below / grain.sizes_per_doubling);
  return (size + step - 1) / step * step;
}

std::vector<std::int64_t> row_widths(std::int64_t max_length, Grain grain) {
  std::vector<std::int64_t> widths;
  for (std::int64_t width = grain.smallest_step; width < max_length; width = padded_size(width + 1, grain)) {
    widths.push_back(width);
  }
  widths.push_back(max_length);
  return widths;
}

RowPlan plan_padded_rows(std::span<const Sample> samples, std::span<const std::int64_t> widths) {
  if (samples.empty()) return {};
  const std::size_t longest = checked_longest(samples, widths);
  RowPlan plan{samples.size(), static_cast<std::size_t>(std::ranges::max(widths)), {}};
  for (const std::int64_t width : widths) {
    if (std::cmp_greater_equal(width, longest)) plan.width = std::min(plan.width, static_cast<std::size_t>(width));
  }
  for (std::size_t row = 0; row < plan.rows; ++row) plan.starts.push_back(row * plan.width);
  return plan;
}

RowPlan plan_rows(std::span<const Sample> samples, std::span<const std::int64_t> widths) {
  if (samples.empty()) return {};
  const std::size_t longest = checked_longest(samples, widths);
  std::vector<std::size_t> order(samples.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](std::size_t left, std::size_t right) {
    return std::pair(samples[right].length(), left) < std::pair(samples[left].length(), right);
  });

  RowPlan best;
  for (const std::int64_t width : widths) {
    if (std::cmp_less(width, longest)) continue;
    RowPlan plan = first_fit(samples, order, static_cast<std::size_t>(width));
    if (best.rows == 0 || std::pair(plan.places(), plan.width) < std::pair(best.places(), best.width)) {
      best = std::move(plan);
    }
  }
  return best;
}

void fill_rows(std::span<const Sample> samples, const RowPlan& plan, const PackedRows& rows) {
  constexpr std::int64_t kPadding = -1;
  std::ranges::fill(rows.inputs, 0);
  std::ranges::fill(rows.targets, kIgnoredTarget);
  std::ranges::fill(rows.positions, kPadding);
  for (std::size_t index = 0; index < samples.size(); ++index) {
    const Sample& sample = samples[index];
    for (std::size_t position = 0; position < sample.length(); ++position) {
      const std::size_t place = plan.starts[index] + position;
      rows.inputs[place] = token_of(sample.tokens[position]);
      if (is_trained(sample.tokens[position + 1])) rows.targets[place] = sample.tokens[position + 1];
      rows.positions[place] = static_cast<std::int64_t>(position);
    }
  }
  // No row begins with padding.
  for (std::size_t place = 1; place < plan.places(); ++place) {
    if (rows.positions[place] == kPadding) rows.positions[place] = rows.positions[place - 1] + 1;
  }
}

ChosenTargets choose_targets(std::span<const std::int64_t> targets, Grain grain) {
  const std::int64_t count = std::ssize(targets) - std::ranges::count(targets, kIgnoredTarget);
  const auto size = static_cast<std::size_t>(padded_size(count, grain));
  ChosenTargets chosen{static_cast<std::size_t>(count), {}, {}};
  for (const bool ignored : {false, true}) {
    for (std::size_t place = 0; place < targets.size() && chosen.places.size() < size; ++place) {
      if ((targets[place] == kIgnoredTarget) != ignored) continue;
      chosen.places.push_back(static_cast<std::int64_t>(place));
      chosen.labels.push_back(targets[place]);
    }
  }
  return chosen;
}

}  // namespace tinsmith::data
