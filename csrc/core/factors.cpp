#include "core/factors.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace tinsmith {
namespace {

constexpr double kLeastEpsilon = 0x1p-100;
constexpr double kNoClip = 0x1p60;

// Longer strips leave fewer partial sums to write and read, and shorter ones let a lone matrix fill a GPU.
constexpr u64 kShortStrip = 32;
constexpr u64 kLongStrip = 64;
constexpr u64 kLeastRowsOfLongStrips = 8192;
constexpr u64 kMostStrips = 2048;

u64 strip_rows(u64 rows, u64 columns) {
  const u64 most = std::clamp<u64>(kMostPartials / (2 * padded_floats(columns)), 1, kMostStrips);
  const u64 wanted = std::max(rows < kLeastRowsOfLongStrips ? kShortStrip : kLongStrip, divide_up(rows, most));
  return divide_up(std::min(wanted, rows), kFactorRowsAbreast) * kFactorRowsAbreast;
}

}  // namespace

FactorsShared factors_shared(const AdafactorOptions& options, double gradient_scale) {
  return {.gradient_scale = static_cast<float>(gradient_scale),
          .epsilon = static_cast<float>(std::max(options.eps, kLeastEpsilon)),
          .clip = static_cast<float>(std::min(options.clip_threshold, kNoClip)),
          .padding = 0};
}

FactorsItem factors_item(const AdafactorOptions& options, u64 rows, u64 columns, u64 step, u64 factors_at) {
  constexpr u64 kLongest = std::numeric_limits<std::int32_t>::max();
  if (rows == 0 || columns == 0 || rows > kLongest || columns > kLongest ||
      factors_at + factor_count(rows, columns) > kLongest) {
    throw std::invalid_argument("tinsmith: Adafactor takes from 1 to 2^31 - 1 rows and columns in a step");
  }
  const double keep = std::min(1 - std::pow(static_cast<double>(step), options.beta2_decay), options.beta2);
  FactorsItem item{};
  item.rows = static_cast<u32>(rows);
  item.columns = static_cast<u32>(columns);
  item.strip_rows = static_cast<u32>(strip_rows(rows, columns));
  item.end_strip = static_cast<u32>(divide_up(rows, item.strip_rows));
  item.factors_at = static_cast<u32>(factors_at);
  item.keep = static_cast<float>(keep);
  item.gain = static_cast<float>(1 - keep);
  return item;
}

std::vector<std::span<const FactoredMatrix>> in_waves(std::span<FactoredMatrix> matrices, u64 capacity) {
  std::vector<std::span<const FactoredMatrix>> waves;
  for (std::size_t first = 0, next = 0; first < matrices.size(); first = next) {
    for (u64 used = 0; next < matrices.size() && used + partial_count(matrices[next].item) <= capacity; ++next) {
      matrices[next].item.partials_at = static_cast<u32>(used);
      used += partial_count(matrices[next].item);
    }
    if (next == first) throw std::invalid_argument("tinsmith: there is too little room for Adafactor's partial sums");
    waves.emplace_back(matrices.subspan(first, next - first));
  }
  return waves;
}

}  // namespace tinsmith
