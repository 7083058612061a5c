#include "data/pack_rows.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <stdexcept>

namespace tinsmith::data {
namespace {

using Values = std::vector<std::int64_t>;

// Samples of the given lengths. The tokens count up from 1 through all of them, and every third is not trained on.
class Samples {
 public:
  explicit Samples(const std::vector<std::size_t>& lengths) {
    std::iota(tokens_.begin(), tokens_.end(), 1);
    std::ranges::transform(tokens_, tokens_.begin(),
                           [](std::int32_t token) { return token % 3 != 0 ? token : untrained(token); });
    std::size_t start = 0;
    for (const std::size_t length : lengths) {
      samples_.push_back({std::span(tokens_).subspan(start, length + 1)});
      start += length + 1;
    }
  }

  [[nodiscard]] std::span<const Sample> all() const { return samples_; }

 private:
  static constexpr std::size_t kCapacity = 2048;
  std::array<std::int32_t, kCapacity> tokens_{};
  std::vector<Sample> samples_;
};

struct Packed {
  RowPlan plan;
  Values inputs, targets, positions;
};

Packed pack(const Samples& samples, const Values& widths) {
  const RowPlan plan = plan_rows(samples.all(), widths);
  const Values stale(plan.places(), 12345);
  Packed packed{plan, stale, stale, stale};
  fill_rows(samples.all(), plan, {packed.inputs, packed.targets, packed.positions});
  return packed;
}

TEST(PackRows, ShiftsTargetsWithinEachSampleAndRestartsPositions) {
  const Packed packed = pack(Samples({2, 4, 3}), {6});
  EXPECT_EQ(packed.inputs, (Values{4, 5, 6, 7, 1, 2, 9, 10, 11, 0, 0, 0}));
  EXPECT_EQ(packed.targets, (Values{5, -100, 7, 8, 2, -100, 10, 11, -100, -100, -100, -100}));
  EXPECT_EQ(packed.positions, (Values{0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4, 5}));
}

TEST(PackRows, TakesTheWidthWithTheLeastPadding) {
  const RowPlan plan = plan_rows(Samples({9, 9, 3, 3}).all(), Values{8, 10, 12, 16});
  EXPECT_EQ(plan.width, 12U);
  EXPECT_EQ(plan.rows, 2U);
}

TEST(PackRows, LeavesFullRowsApartAndInOrder) {
  const RowPlan plan = plan_rows(Samples({8, 8, 8, 8}).all(), Values{32, 16, 8});
  EXPECT_EQ(plan.width, 8U);
  EXPECT_EQ(plan.starts, (std::vector<std::size_t>{0, 8, 16, 24}));
}

TEST(PackRows, PadsEachSampleToTheNarrowestWidthThatHoldsThemAll) {
  const RowPlan plan = plan_padded_rows(Samples({3, 17, 5}).all(), row_widths(40));
  EXPECT_EQ(plan.starts, (std::vector<std::size_t>{0, 32, 64}));
  EXPECT_EQ(row_widths(40), (Values{16, 32, 40}));
  EXPECT_EQ(row_widths(7), Values{7});
}

TEST(PackRows, GivesNoRowsForNoSamples) { EXPECT_TRUE(pack(Samples({}), {4}).inputs.empty()); }

TEST(PackRows, RefusesWhatItWouldHaveToCutOrDrop) {
  EXPECT_THROW(pack(Samples({3, 5}), {4, -1}), std::invalid_argument);
  EXPECT_THROW(pack(Samples({3}), {}), std::invalid_argument);
  EXPECT_THROW(pack(Samples({3, 0}), {4}), std::invalid_argument);
}

TEST(PackRows, ChoosesTheTargetsAndFillsUpWithIgnoredPlaces) {
  Values targets(20, kIgnoredTarget);
  EXPECT_TRUE(choose_targets(targets).places.empty());
  targets[1] = 0;
  targets[19] = 7;
  const ChosenTargets chosen = choose_targets(targets);
  EXPECT_EQ(chosen.count, 2U);
  EXPECT_EQ(chosen.places, (Values{1, 19, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14}));
  Values labels{0, 7};
  labels.resize(16, kIgnoredTarget);
  EXPECT_EQ(chosen.labels, labels);
  EXPECT_EQ(choose_targets(std::span(targets).first(3)).places, (Values{1, 0, 2}));
}

void expect_each_sample_whole(const Samples& samples, const Packed& packed) {
  std::size_t inputs = 0;
  for (const Sample& sample : samples.all()) {
    const auto found = std::ranges::search(packed.inputs, sample.tokens.first(sample.length()), {}, {}, token_of);
    ASSERT_FALSE(found.empty());
    const auto start = static_cast<std::size_t>(found.begin() - packed.inputs.begin());
    EXPECT_LE(start % packed.plan.width + sample.length(), packed.plan.width);
    EXPECT_EQ(packed.positions[start], 0);
    inputs += sample.length();
  }
  EXPECT_EQ(std::ranges::count(packed.inputs, 0), std::ssize(packed.inputs) - static_cast<std::ptrdiff_t>(inputs));
}

TEST(PackRows, KeepsEverySampleWholeAndWastesUnderHalfOfAllRowsButOne) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<std::size_t> lengths(1 + random() % 24);
    for (std::size_t& length : lengths) length = 1 + random() % 64;
    const Samples samples(lengths);
    const Packed packed = pack(samples, {16, 32, 48, 64, 80});
    expect_each_sample_whole(samples, packed);
    EXPECT_EQ(std::ranges::count(packed.positions, 0), std::ssize(lengths));
    EXPECT_LT(packed.plan.places() - packed.plan.width, 2 * std::reduce(lengths.begin(), lengths.end()));
  }
}

}  // namespace
}  // namespace tinsmith::data
