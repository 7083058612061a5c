#include "data/judged_rows.h"

#include <gtest/gtest.h>

#include <array>
#include <stdexcept>

namespace tinsmith::data {
namespace {

using Marked = std::vector<std::int32_t>;
using Values = std::vector<std::int64_t>;

constexpr std::array kRow{untrained(1), untrained(2), 3, 4, kVerdictMark, untrained(1), untrained(2), 5, 6, 7};
constexpr Grain kEven{2, 1024};

AnswerBatch batch_of_the_pair(AnswerOptions options) {
  const auto [good, bad] = judged_of({kRow});
  const std::array samples{good, bad};
  return batch_answers(samples, plan_padded_rows(samples, Values{4}), options);
}

TEST(JudgedRows, ASharedPromptStandsOnceAndPredictsBothAnswers) {
  const AnswerBatch batch = batch_of_the_pair({.shares_prompts = true, .scores_prompts = false, .grain = kEven});
  EXPECT_EQ(batch.tokens, 5U);
  EXPECT_EQ(batch.inputs, (Values{1, 2, 3, 5, 6, 0}));
  EXPECT_EQ(batch.positions, (Values{0, 1, 2, 2, 3, 0}));
  EXPECT_EQ(batch.places, (Values{1, 2, 1, 3, 4, 5}));
  EXPECT_EQ(batch.labels, (Values{3, 4, 5, 6, 7, kIgnoredTarget}));
  EXPECT_EQ(batch.owners, (Values{0, 0, 1, 1, 1, kNoOwner}));
  EXPECT_EQ(batch.spread, (Values{0, 1, 2, 3, 0, 1, 3, 4}));
  EXPECT_EQ(batch.gather, (Values{0, 1, 2, 6, 7, 5}));
}

TEST(JudgedRows, OnlyTheFirstSamplesPromptIsScored) {
  const AnswerBatch batch = batch_of_the_pair({.shares_prompts = false, .scores_prompts = true, .grain = kEven});
  EXPECT_EQ(batch.places, (Values{0, 1, 2, 5, 6, 7}));
  EXPECT_EQ(batch.owners, (Values{2, 0, 0, 1, 1, 1}));
}

TEST(JudgedRows, AMismatchedSampleIsCutAtTheLimit) {
  const Marked asking{untrained(8), untrained(9), untrained(9), 3};
  EXPECT_EQ(mismatched({asking}, judged_of({kRow}).bad, 4), (Marked{untrained(8), untrained(9), untrained(9), 5, 6}));
  EXPECT_THROW(judged_of({asking}), std::invalid_argument);
}

}  // namespace
}  // namespace tinsmith::data
