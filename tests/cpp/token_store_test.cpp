#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <system_error>

#include "data/split.h"
#include "data/store_writer.h"

namespace tinsmith::data {
namespace {

using Row = std::vector<std::int32_t>;

class TemporaryFile {
 public:
  [[nodiscard]] int descriptor() const { return fileno(file_.get()); }

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{std::tmpfile(), std::fclose};
};

struct Draft {
  explicit Draft(std::size_t max_length, std::optional<std::int32_t> bos = {})
      : writer(file.descriptor(), scratch.descriptor(), {max_length, max_length}, bos) {}

  void add_record(const Row& tokens) {
    writer.open_record();
    writer.add_example({tokens}, {});
  }

  Store finish() {
    writer.finish("summary");
    return Store(file.descriptor());
  }

  TemporaryFile file, scratch;
  StoreWriter writer;
};

std::vector<Row> rows_of(const Store& store) {
  std::vector<Row> rows;
  rows.reserve(store.rows().size());
  for (std::size_t row = 0; row < store.rows().size(); ++row) {
    rows.emplace_back(store.sample(row).tokens.begin(), store.sample(row).tokens.end());
  }
  return rows;
}

TEST(TokenStore, OpensEachRowOfATextWithBos) {
  Draft draft(2, 9);
  draft.writer.add_text(Row{1, 2, 3}, std::array<std::uint8_t, 3>{2, 1, 5}, {0, 10});
  draft.writer.add_text(Row{4}, {}, {0, 20});
  EXPECT_TRUE(draft.writer.end_text());
  draft.writer.add_text(Row{5}, {}, {1, 1});
  const Store store = draft.finish();
  EXPECT_EQ(rows_of(store), (std::vector<Row>{{9, 1, 2}, {9, 3, 4}, {9, 5}}));
  EXPECT_EQ(store.rows()[1].origin.line, 13);
  EXPECT_EQ(store.rows()[2].origin.file, 1);
  EXPECT_EQ(store.summary(), "summary");
}

TEST(TokenStore, OrElseWithTheTokenBefore) {
  Draft draft(2);
  draft.writer.add_text(Row{1, 2, 3, 4, 5}, {}, {});
  EXPECT_TRUE(draft.writer.end_text());
  draft.writer.add_text(Row{6}, {}, {});
  EXPECT_FALSE(draft.writer.end_text());
  EXPECT_EQ(rows_of(draft.finish()), (std::vector<Row>{{1, 2, 3}, {3, 4, 5}}));
}

TEST(TokenStore, CutsAnExampleAndDropsOneLeftWithNoTarget) {
  Draft draft(2);
  EXPECT_EQ(draft.writer.add_example({Row{~7, ~0, 3, 99}}, {}), 1U);
  EXPECT_EQ(draft.writer.add_example({Row{1, ~2, ~3, 4}}, {}), 0U);
  EXPECT_EQ(draft.writer.add_example({}, {}), 0U);
  EXPECT_THROW(draft.writer.add_text(Row{1, -2}, {}, {}), std::invalid_argument);
  const Store store = draft.finish();
  EXPECT_EQ(rows_of(store), (std::vector<Row>{{-8, -1, 3}}));
  EXPECT_EQ(store.header().targets, 1U);
  EXPECT_EQ(store.header().largest_token, 7);
}

TEST(TokenStore, KeepsAPictureWholeOrNotAtAllAndNeverTrainsOnIt) {
  constexpr std::int32_t kPicture = kFirstPicture + 5;
  const Row cut{1, 2, kPicture, kPicture, kPicture, 3};
  const Row whole{1, kPicture, kPicture, 3};
  Draft draft(3);
  for (Tokens tokens : {Tokens(cut), Tokens(whole)}) {
    const Row marked = mark_answers(tokens, std::array<std::int64_t, 1>{std::ssize(tokens)}, true);
    EXPECT_EQ(draft.writer.add_example({marked}, {}), 1U);
  }
  const Store store = draft.finish();
  EXPECT_EQ(rows_of(store), (std::vector<Row>{{1, 2}, {1, ~kPicture, ~kPicture, 3}}));
  EXPECT_EQ(store.header().largest_token, 3);
}

TEST(MarkAnswers, MarksEveryOtherSpanAndLeavesTheRest) {
  const Row tokens{1, 2, 3, 4, 5, 6, 7, -1};
  Tokens rest = tokens;
  EXPECT_EQ(mark_answers(rest, std::array<std::int64_t, 4>{2, 1, 1, 1}, false), (Row{~1, ~2, 3, ~4, 5}));
  EXPECT_EQ(mark_answers(rest, std::array<std::int64_t, 2>{1, 1}, true), (Row{6, 7}));
  EXPECT_THROW(mark_answers(rest, std::array<std::int64_t, 1>{2}, false), std::invalid_argument);
  EXPECT_THROW(mark_answers(rest, std::array<std::int64_t, 1>{1}, false), std::invalid_argument);
}

TEST(TokenStore, DoublesNeitherTheOpeningNorTheClosingOfAText) {
  Draft draft(3, 9);
  draft.writer.add_text(Row{9, 1}, {}, {});
  draft.writer.add_text(Row{9, 8}, {}, {});
  EXPECT_TRUE(draft.writer.end_text(8));
  draft.writer.add_text(Row{9}, {}, {});
  EXPECT_FALSE(draft.writer.end_text(8));
  draft.writer.add_text(Row{2, 3, 4}, {}, {0, 5});
  EXPECT_TRUE(draft.writer.end_text(8, {0, 7}));
  const Store store = draft.finish();
  EXPECT_EQ(rows_of(store), (std::vector<Row>{{9, 1, 9, 8}, {9, 2, 3, 4}, {9, 8}}));
  EXPECT_EQ(store.rows().back().origin.line, 7);
}

TEST(TokenStore, KeepsMoreThanItsBuffersHold) {
  Row tokens(600'001);
  std::iota(tokens.begin(), tokens.end(), 0);
  Draft draft(12);
  draft.writer.add_text(tokens, {}, {});
  const Store store = draft.finish();
  ASSERT_EQ(store.rows().size(), 50'000U);
  EXPECT_TRUE(std::ranges::equal(store.sample(49'999).tokens, std::span(tokens).last(13)));
}

TEST(TokenStore, NoticesAChangeToAnyByteAndAnyOtherLength) {
  Draft draft(2);
  draft.writer.add_text(Row{1, 2, 3, 4}, {}, {});
  draft.finish();
  const int file = draft.file.descriptor();
  std::vector<std::byte> whole;
  for_each_block(file, 0, [&](Bytes block) { whole.insert(whole.end(), block.begin(), block.end()); });
  for (std::size_t offset = 0; offset < whole.size(); ++offset) {
    write_at(file, offset, std::array{whole[offset] ^ std::byte{0x80}});
    EXPECT_THROW(Store{file}, UnusableStore) << offset;
    ASSERT_EQ(ftruncate(file, static_cast<off_t>(offset)), 0);
    EXPECT_THROW(Store{file}, UnusableStore) << offset;
    write_at(file, 0, whole);
  }
  EXPECT_EQ(Store(file).rows().size(), 2U);
  write_at(file, whole.size(), std::array{std::byte{0}});
  EXPECT_THROW(Store{file}, UnusableStore);
}

TEST(TokenStore, ReportsAFailedWrite) { EXPECT_THROW(StoreWriter(-1, -1, {2, 2}, {}).finish("a"), std::system_error); }

TEST(Split, PutsEveryGroupWholeIntoOnePart) {
  std::seed_seq seed{3};
  std::mt19937 random(seed);
  for (int trial = 0; trial < 50; ++trial) {
    Draft draft(8);
    for (auto count = 1 + random() % 200; count > 0; --count) {
      if (random() % 3 != 0) draft.writer.open_record();
      draft.writer.add_example({Row(2 + random() % 8, static_cast<std::int32_t>(count))}, {});
    }
    const Store store = draft.finish();
    const Split split(store, {5, 1000});
    std::vector<std::size_t> seen;
    std::vector<std::optional<Part>> part_of(store.header().groups);
    for (const Part part : {Part::kTrain, Part::kHeldOut}) {
      std::size_t longest = 0;
      for (std::size_t index = 0; index < split.size(part); ++index) {
        seen.push_back(split.row(part, index));
        longest = std::max(longest, store.length(seen.back()));
        EXPECT_EQ(std::exchange(part_of[store.rows()[seen.back()].group], part).value_or(part), part);
      }
      EXPECT_EQ(split.longest(part), longest);
    }
    std::ranges::sort(seen);
    EXPECT_EQ(seen.size(), store.rows().size());
    EXPECT_EQ(std::ranges::adjacent_find(seen), seen.end());
    const auto groups = std::ssize(part_of);
    EXPECT_EQ(std::ranges::count(part_of, Part::kHeldOut), std::min<std::ptrdiff_t>(5, groups - 1));
  }
}

TEST(Split, HoldsOutNoMoreTokensThanItMust) {
  Row tokens(10'000);
  std::iota(tokens.begin(), tokens.end(), 1);
  Draft draft(10, 0);
  draft.writer.add_text(tokens, {}, {});
  const Store store = draft.finish();
  EXPECT_EQ(Split(store, {100, 41}).size(Part::kHeldOut), 5U);
  EXPECT_EQ(Split(store, {}).size(Part::kTrain), 1000U);
  EXPECT_NE(Split(store, {}).fingerprint(), Split(store, {100, 41}).fingerprint());
  EXPECT_THROW(static_cast<void>(Split(store, {}).row(Part::kHeldOut, 0)), std::out_of_range);
}

std::multiset<std::int32_t> first_tokens(const Store& store, const Split& split, Part part) {
  std::multiset<std::int32_t> tokens;
  for (std::size_t index = 0; index < split.size(part); ++index) {
    tokens.insert(store.sample(split.row(part, index)).tokens.front());
  }
  return tokens;
}

TEST(Split, PutsEqualGroupsOnOneSideAndLeavesSomeToTrainOn) {
  std::seed_seq seed{4};
  std::mt19937 random(seed);
  for (std::uint32_t kinds = 1; kinds < 60; ++kinds) {
    Draft draft(8);
    for (int count = 0; count < 100; ++count) draft.add_record({static_cast<std::int32_t>(random() % kinds), 1});
    const Store store = draft.finish();
    const Split split(store, {10, 1000});
    const auto trained = first_tokens(store, split, Part::kTrain);
    const auto held_out = first_tokens(store, split, Part::kHeldOut);
    EXPECT_EQ(trained.size() + held_out.size(), 100U);
    EXPECT_EQ(held_out.empty(), kinds == 1);
    EXPECT_LE(held_out.size(), kinds < 20 ? 50U : 10U);
    for (const std::int32_t token : held_out) EXPECT_FALSE(trained.contains(token));
  }
}

TEST(Split, HoldsOutWhatIsGivenForEvaluationUnlessItIsTrainedOn) {
  Draft draft(8);
  for (const std::int32_t token : {1, 2, 3}) draft.add_record({token, 1});
  draft.writer.begin_evaluation();
  for (const std::int32_t token : {4, 2, 5}) draft.add_record({token, 1});
  const Store store = draft.finish();
  const Split split(store, {100, 1000});
  EXPECT_EQ(first_tokens(store, split, Part::kTrain), (std::multiset{1, 2, 3}));
  EXPECT_EQ(first_tokens(store, split, Part::kHeldOut), (std::multiset{4, 5}));
  EXPECT_EQ(split.repeated_groups(), 1U);
  EXPECT_EQ(store.header().targets, 3U);
  EXPECT_EQ(Split(store, {1, 1000}).size(Part::kHeldOut), 1U);
  EXPECT_EQ(Split(store, {}).size(Part::kTrain), 3U);
}

}  // namespace
}  // namespace tinsmith::data
