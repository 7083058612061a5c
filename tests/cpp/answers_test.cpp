#include "data/answers.h"

#include <gtest/gtest.h>

#include <array>
#include <stdexcept>

namespace tinsmith::data {
namespace {

using Row = std::vector<std::int32_t>;

constexpr std::array<std::int64_t, 2> kStops{9, 8};
constexpr Ending kEnding{9, kStops};

TEST(Answers, BeginWhereTheWholeDepartsFromThePrompt) {
  EXPECT_EQ(mark_completion(Row{0, 2}, Row{0, 2, 3}, {}), (Row{~0, ~2, 3}));
  EXPECT_EQ(mark_completion(Row{1, 2, 3}, Row{1, 5}, {}), (Row{~1, 5}));
  EXPECT_EQ(mark_completion(Row{1, 2, 3}, Row{1, 2}, {}), (Row{~1, ~2}));
  EXPECT_EQ(mark_completion({}, Row{1}, {}), Row{1});
}

TEST(Answers, AreClosedUnlessTheyEndInAStop) {
  for (const auto mark : {mark_completion, mark_turn}) {
    EXPECT_EQ(mark(Row{1}, Row{1, 2}, kEnding), (Row{~1, 2, 9}));
    EXPECT_EQ(mark(Row{1}, Row{1, 2, 8}, kEnding), (Row{~1, 2, 8}));
    EXPECT_EQ(mark({}, {}, kEnding), Row{9});
  }
}

TEST(Answers, EndWithTheLastEndingOfTheirOwnTurn) {
  EXPECT_EQ(mark_turn(Row{1}, Row{1, 9, 2, 9, 3}, kEnding), (Row{~1, 9, 2, 9}));
  EXPECT_EQ(mark_turn(Row{1, 9}, Row{1, 9, 2}, kEnding), (Row{~1, ~9, 2, 9}));
  EXPECT_EQ(mark_completion(Row{1}, Row{1, 9, 3}, kEnding), (Row{~1, 9, 3, 9}));
}

TEST(Answers, RefuseATokenThatWouldReadAsAMark) {
  EXPECT_THROW(mark_turn(Row{1}, Row{1, -2}, kEnding), std::invalid_argument);
  EXPECT_THROW(mark_completion(Row{1}, Row{1, 2}, {-1, {}}), std::invalid_argument);
}

TEST(Answers, JoinOnlyATurnThatRepeatsThemWhole) {
  const Row marked{~1, ~2, 3, ~4, 5};
  for (const Row& other : {Row{~1, 7}, Row{1, 2, 3, 4, 5, 6}}) {
    Row later = marked;
    EXPECT_FALSE(absorb(later, {other}));
    EXPECT_EQ(later, marked);
  }
  Row later = marked;
  EXPECT_TRUE(absorb(later, {Row{~1, 2, ~3}}));
  EXPECT_EQ(later, (Row{~1, 2, 3, ~4, 5}));
}

}  // namespace
}  // namespace tinsmith::data
