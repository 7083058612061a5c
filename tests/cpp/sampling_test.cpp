#include "tinsmith/sampling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "typed_values.h"

namespace tinsmith::testing {
namespace {

using Shares = std::map<std::int64_t, double>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::size_t kLargeVocabulary = 152'000;

// The definition, with a full sort.
Shares exact_shares(const std::vector<float>& logits, const SamplingOptions& options) {
  std::vector<std::int64_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](auto token) { return std::pair(-logits[token], token); });
  if (options.top_k != 0) order.resize(std::min(order.size(), options.top_k));
  const auto weight = [&](std::int64_t id) { return std::exp((logits[id] - logits[order[0]]) / options.temperature); };
  double total = 0;
  for (const std::int64_t id : order) total += weight(id);
  Shares shares;
  double kept = 0;
  for (const std::int64_t id : order) {
    kept += shares[id] = weight(id);
    if (kept >= options.top_p * total) break;
  }
  for (auto& [id, share] : shares) share /= kept;
  return shares;
}

void expect_drawn_as(const Shares& shares, const std::vector<float>& logits, const SamplingOptions& options,
                     std::uint64_t samples) {
  std::map<std::int64_t, double> counts;
  for (std::uint64_t counter = 0; counter < samples; ++counter) ++counts[sample(logits, counter, options)];
  for (const auto& [id, count] : counts) EXPECT_TRUE(shares.contains(id)) << id << " was sampled";
  for (const auto& [id, share] : shares) {
    const double mean = share * static_cast<double>(samples);
    // Five deviations of a binomial count, and a little for those too rare to be normal.
    EXPECT_NEAR(counts[id], mean, 5 * std::sqrt(mean * (1 - share)) + 2) << id;
  }
}

TEST(Sampling, SamplesFollowTheSoftmaxOfTheKeptTokens) {
  std::mt19937 random(1);
  for (unsigned trial = 0; trial < 24; ++trial) {
    std::vector<float> logits = normal(1 + random() % 40, trial, 1.5F);
    if (trial % 3 == 0) std::ranges::transform(logits, logits.begin(), [](float each) { return std::round(each); });
    const SamplingOptions options{.temperature = 0.4 * (1 + trial % 5),
                                  .top_k = trial % 2 == 0 ? 0 : 1 + random() % 12,
                                  .top_p = trial % 4 < 2 ? 1 : 0.313 + 0.1 * static_cast<double>(random() % 7),
                                  .seed = trial};
    SCOPED_TRACE(trial);
    expect_drawn_as(exact_shares(logits, options), logits, options, 4000);
  }
}

TEST(Sampling, OnlyKeptTokensAreSampledFromALargeVocabulary) {
  std::vector<float> logits = normal(kLargeVocabulary, 2, 1);
  // They hold a little over half of the probability, so a sample that ignores the cut soon shows.
  for (const std::size_t id : {std::size_t{0}, std::size_t{65'536}, kLargeVocabulary - 1}) logits[id] = 11.5F;
  for (const SamplingOptions options : {SamplingOptions{.top_k = 3}, {.top_p = 0.5}, {.top_k = 900, .top_p = 0.9}}) {
    const Shares shares = exact_shares(logits, options);
    ASSERT_EQ(shares.size(), 3U);
    expect_drawn_as(shares, logits, options, 20);
  }
}

TEST(Sampling, TheFirstOfEqualTokensIsTheLikelier) {
  const std::vector<float> logits{0, 2, 2, 2, 2, 1};
  expect_drawn_as({{1, 1.0}}, logits, {.temperature = 0}, 10);
  expect_drawn_as({{1, 1.0}}, logits, {.top_k = 1}, 50);
  expect_drawn_as({{1, 1.0}}, logits, {.top_p = 1e-300}, 50);
  expect_drawn_as({{0, 0.5}, {1, 0.5}}, {3, 3, 3, 3}, {.top_p = 0.5}, 500);
}

TEST(Sampling, NonFiniteLogitsAndExtremeTemperaturesAreSafe) {
  for (const double temperature : {5e-324, 1.0, 1e308}) {
    for (SamplingOptions options : {SamplingOptions{}, {.top_k = 4}, {.top_p = 0.99}, {.top_k = 4, .top_p = 0.99}}) {
      options.temperature = temperature;
      expect_drawn_as({{1, 0.5}, {3, 0.5}}, {kNan, -3e38F, -kInfinity, -3e38F, kNan}, options, 300);
      expect_drawn_as({{0, 0.5}, {4, 0.5}}, {kInfinity, 3e38F, kNan, -kInfinity, kInfinity}, options, 300);
      expect_drawn_as({{kNoToken, 1.0}}, {kNan, -kInfinity, kNan, kNan, kNan}, options, 10);
    }
  }
  expect_drawn_as({{2, 1.0}}, {kNan, 1, 2, kNan}, {.temperature = 0}, 10);
}

TEST(Sampling, ARowSamplesTheSameAloneAndInAnyBatchInEachType) {
  in_each_type([]<class Element>(Element) {
    constexpr std::size_t width = 333;
    const std::vector<std::uint64_t> counters{7, 0, ~std::uint64_t{0}, 7, 1U << 31};
    const std::vector<Element> logits = normal_in<Element>(counters.size() * width, 3);
    const std::vector<double> exact = doubles(logits);
    const std::vector<float> wide(exact.begin(), exact.end());
    const SamplingOptions options{.top_p = 0.9, .seed = 5};
    std::vector<std::int64_t> tokens(counters.size());
    sample(logits, counters, tokens, options, threads(3));
    for (std::size_t row = 0; row < counters.size(); ++row) {
      EXPECT_EQ(tokens[row], sample(std::span(wide).subspan(row * width, width), counters[row], options));
    }
  });
}

TEST(Sampling, RoundingInTheLogitsDoesNotChangeTheSample) {
  const std::vector<float> logits = normal(20'000, 4, 1);
  std::vector<float> nudged = normal(logits.size(), 5, 1e-4F);
  std::ranges::transform(nudged, logits, nudged.begin(), std::plus());
  for (std::uint64_t counter = 0; counter < 50; ++counter) EXPECT_EQ(sample(logits, counter), sample(nudged, counter));
}

TEST(Sampling, NeighbouringSeedsAndCountersAreUnrelated) {
  const std::vector<float> logits(10, 0.0F);
  int next_counter = 0;
  int next_seed = 0;
  int swapped = 0;
  for (std::uint64_t counter = 0; counter < 2000; ++counter) {
    const std::int64_t token = sample(logits, counter + 1);
    next_counter += token == sample(logits, counter + 2) ? 1 : 0;
    next_seed += token == sample(logits, counter + 1, {.seed = 1}) ? 1 : 0;
    swapped += token == sample(logits, counter, {.seed = 1}) ? 1 : 0;
  }
  for (const int agreements : {next_counter, next_seed, swapped}) EXPECT_NEAR(agreements, 200, 67);
}

TEST(Sampling, RefusesBadOptionsAndSizes) {
  const std::vector<float> logits{1, 2, 3};
  for (const SamplingOptions options : {SamplingOptions{.temperature = -1},
                                        {.temperature = kNan},
                                        {.temperature = static_cast<double>(kInfinity)},
                                        {.top_p = 0},
                                        {.top_p = 1.1},
                                        {.top_p = kNan}}) {
    EXPECT_THROW(sample(logits, 0, options), std::invalid_argument);
  }
  EXPECT_THROW(sample(std::span<const float>(), 0), std::invalid_argument);
  const std::vector<std::uint64_t> counters{0, 1};
  std::vector<std::int64_t> tokens{9, 9};
  EXPECT_THROW(sample(logits, counters, tokens), std::invalid_argument);
  EXPECT_THROW(sample(logits, std::span(counters).first(1), tokens), std::invalid_argument);
  EXPECT_EQ(tokens, (std::vector<std::int64_t>{9, 9}));
}

}  // namespace
}  // namespace tinsmith::testing
