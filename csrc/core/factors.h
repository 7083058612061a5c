// Adafactor's second moment: a matrix's mean squares by row and by column, and the factors that they give a gradient.
//
//   r_i = keep r_i + (1 - keep) (mean_j g_ij^2 + epsilon), and likewise c_j
//   u_ij = g_ij / sqrt(r_i c_j / mean(c)), scaled down to a root mean square of at most `clip`
//
// So u_ij is g_ij times a factor of its row and one of its column, and core/momentum.h does the rest. The mean square
// of u is mean(c) sum_j (sum_i g_ij^2 / r_i) / c_j over the count. Once a row is summed, its r_i is known, and so that
// inner sum is found in the same reading of the gradient as the column's own. A strip of rows leaves both as partial
// sums.
#pragma once

#include "core/rows.h"

namespace tinsmith {

TS_CONSTEXPR u32 kFactorRowsAbreast = 4;                       // that a GPU thread reads at once
TS_CONSTEXPR u32 kFactorColumnsEach = 2 * kRowRun;             // and its elements in each
TS_CONSTEXPR u32 kFactorColumnsAbreast = 32;                   // whose partial sums a GPU group adds up
TS_CONSTEXPR float kLargestFactoredGradient = 1.09951163e12F;  // 2^40, so that any sum of squares is finite

TS_CONSTEXPR u32 kSumsRows = 1;
TS_CONSTEXPR u32 kSumsColumns = 2;

struct FactorsShared {
  float gradient_scale;
  float epsilon;
  float clip;
  u32 padding;
};

// One matrix, or some of its strips.
struct FactorsItem {
  u32 rows;
  u32 columns;
  u32 strip_rows;
  u32 first_strip;
  u32 end_strip;
  u32 factors_at;   // the columns' factors, and then the rows'; both padded to whole runs
  u32 partials_at;  // for each strip, its sums of g^2, and then of g^2 / r; padded likewise
  float keep;
  float gain;  // 1 - keep
  // Only for a GPU:
  u32 team;  // the threads that share a row
  u32 sums;  // both kinds at once, unless a row is too long for a team's registers
  u32 wide;
};

}  // namespace tinsmith

#ifdef TS_LANES
#include "core/formats.h"

namespace tinsmith {
namespace TS_LANES {

TS_CONSTEXPR float kLargestRowWeight = 1.15292150e18F;     // 2^60
TS_CONSTEXPR float kLargestColumnFactor = 1.18059162e21F;  // 2^70, so that its product with a row's is finite
TS_CONSTEXPR float kLeastMeanSquare = 7.88860905e-31F;     // 2^-100

TS_FUNCTION u32 in_whole_runs(u32 count) { return (count + kRowRun - 1U) / kRowRun * kRowRun; }

// Whether a sum of squares may hold a gradient that `guarded` would change. It is asked of the bits, as in formats.h.
TS_FUNCTION bool needs_guard(F32 sum) {
  const U32 limit = as_bits(splat(kLargestFactoredGradient * kLargestFactoredGradient));
  return any_lane((as_bits(sum) & kMagnitudeMask) > limit ? splat(1U) : splat(0U));
}

TS_FUNCTION F32 guarded(F32 gradient) {
  return clamp_magnitude(finite_or_zero(gradient), splat(kLargestFactoredGradient));
}

TS_FUNCTION F32 next_mean_square(F32 old, F32 sum, u32 count, TS_CONSTANT FactorsShared& shared,
                                 TS_CONSTANT FactorsItem& item) {
  const F32 mean = quotient(sum, splat(float(count))) * shared.gradient_scale * shared.gradient_scale;
  return fused(mean + shared.epsilon, splat(item.gain), old * item.keep);
}

TS_FUNCTION F32 inverse_root(F32 value) { return quotient(splat(1.0F), square_root(value)); }

// What a row's unscaled squares count for in the second partial sum.
TS_FUNCTION F32 row_weight(F32 factor, TS_CONSTANT FactorsShared& shared) {
  const F32 root = clamp_magnitude(factor * shared.gradient_scale, splat(kLargestRowWeight));
  return root * root;
}

// A column's share of the mean square of g / sqrt(r c).
TS_FUNCTION F32 column_load(F32 weighted_sum, F32 mean_square, TS_CONSTANT FactorsItem& item) {
  return quotient(quotient(weighted_sum, splat(float(item.rows) * float(item.columns))), mean_square);
}

// What all of a matrix's factors have in common, from the sums over its columns.
TS_FUNCTION F32 common_factor(F32 mean_squares, F32 loads, TS_CONSTANT FactorsShared& shared,
                              TS_CONSTANT FactorsItem& item) {
  const F32 unclipped = square_root(quotient(mean_squares, splat(float(item.columns))));
  return minimum(unclipped, inverse_root(maximum(loads, splat(kLeastMeanSquare))) * shared.clip);
}

TS_FUNCTION F32 column_factor(F32 mean_square, F32 common) {
  return minimum(common * inverse_root(mean_square), splat(kLargestColumnFactor));
}

}  // namespace TS_LANES
}  // namespace tinsmith
#endif  // TS_LANES

#ifdef TS_HOST
#include <span>
#include <vector>

#include "core/operand.h"
#include "tinsmith/optim.h"

namespace tinsmith {

// In floats. It holds the partial sums of a matrix, unless that has only one strip.
inline constexpr u64 kMostPartials = u64{1} << 23;

struct FactoredMatrix {
  Operand gradients;  // contiguous
  void* row_means = nullptr;
  void* column_means = nullptr;
  FactorsItem item{};
};

struct FactorsCall {
  FactorsShared shared{};
  void* factors = nullptr;
  void* partials = nullptr;
  std::vector<FactoredMatrix> matrices;
};

FactorsShared factors_shared(const AdafactorOptions& options, double gradient_scale);

// Its strips follow from its shape alone, and so does the order of every sum.
FactorsItem factors_item(const AdafactorOptions& options, u64 rows, u64 columns, u64 step, u64 factors_at);

constexpr u64 padded_floats(u64 count) { return divide_up(count, kRowRun) * kRowRun; }
constexpr u64 factor_count(u64 rows, u64 columns) { return padded_floats(rows) + padded_floats(columns); }
constexpr u64 partial_count(const FactorsItem& item) { return 2 * padded_floats(item.columns) * item.end_strip; }

// Cuts the matrices into waves that take turns with `capacity` partial sums, and gives each its place there.
std::vector<std::span<const FactoredMatrix>> in_waves(std::span<FactoredMatrix> matrices, u64 capacity);

}  // namespace tinsmith
#endif  // TS_HOST
