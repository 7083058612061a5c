#include "replay/tape.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <stdexcept>
#include <vector>

namespace tinsmith::replay {
namespace {

using Indices = std::vector<std::size_t>;
constexpr Word kElements = 10;
constexpr Word kFirstResult = 2;  // after one input and one constant

struct Step {
  std::vector<Word> reads;
  std::vector<Word> results;
  Call::Kind kind = Call::Kind::kPython;
};

// Each buffer has so many floats, and one view of the same number.
std::vector<Word> written(Word buffers, const std::vector<Step>& steps, const std::vector<Word>& outputs,
                          Word offset = 0, Word elements = kElements, Word shared = 0) {
  std::vector<Word> words = {1, buffers};
  const auto add = [&](const std::vector<Word>& more) { words.insert(words.end(), more.begin(), more.end()); };
  const auto add_list = [&](const std::vector<Word>& items) {
    words.push_back(std::ssize(items));
    add(items);
  };
  for (Word buffer = 0; buffer < buffers; ++buffer) add({0, 4, buffer == shared ? 1 : 0, 1, elements, 1, 1});
  words.push_back(buffers);
  for (Word buffer = 0; buffer < buffers; ++buffer) add({buffer, offset, 1, elements, 1, 1});
  words.push_back(std::ssize(steps));
  for (const Step& step : steps) {
    add({static_cast<Word>(step.kind), 0, 0, 0});
    add_list(step.reads);
    add_list(step.results);
  }
  add_list(outputs);
  return words;
}

Tape read(const std::vector<Word>& words) { return read_tape(words, 1, 1); }

TEST(Tape, FreesEachResultAfterItsLastUseButNoInputOrOutput) {
  const Tape tape = read(written(6, {{{0}, {2, Call::kDropped, 3}}, {{1, 2}, {4}}, {{0, 2, 4}, {5}}}, {4, 5}));
  EXPECT_EQ(tape.calls[0].spent, Indices{3});
  EXPECT_EQ(tape.calls[1].spent, Indices{});
  EXPECT_EQ(tape.calls[2].spent, Indices{2});
  EXPECT_EQ(tape.peak_bytes, kElements * 3 * 4);
}

TEST(Tape, NoCallReadsWhatWasFreed) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const Word buffers = kFirstResult + 1 + static_cast<Word>(random() % 20);
    const auto below = [&](Word count) { return static_cast<Word>(random()) % count; };
    std::vector<Step> steps;
    for (Word made = kFirstResult; made < buffers; ++made)
      steps.push_back({{below(made), below(made)}, {made}, below(2) == 0 ? Call::Kind::kMm : Call::Kind::kPython});
    const Word output = below(buffers);
    std::vector<bool> freed(static_cast<std::size_t>(buffers));
    const Tape tape = read(written(buffers, steps, {output}));
    for (const Call& call : tape.calls) {
      if (const auto donor = tape.buffers[static_cast<std::size_t>(call.results[0])].donor) {
        ASSERT_FALSE(freed[*donor]);
        freed[*donor] = true;
      }
      for (const std::size_t view : call.views) ASSERT_FALSE(freed[view]);
      for (const std::size_t buffer : call.spent) freed[buffer] = true;
    }
    for (Word buffer = 0; buffer < buffers; ++buffer)
      ASSERT_EQ(freed[static_cast<std::size_t>(buffer)], buffer >= kFirstResult && buffer != output);
  }
}

TEST(Tape, RecyclesAnAllocationUnlessItIsSharedOrThatWouldRaiseThePeak) {
  constexpr auto kAllocate = Call::Kind::kAllocate;
  const std::vector<Step> steps = {{{}, {2}, kAllocate}, {{0}, {3}}, {{}, {4}, kAllocate}};
  EXPECT_EQ(read(written(5, steps, {4})).buffers[4].donor, 2U);
  EXPECT_EQ(read(written(5, steps, {4}, 0, kElements, 2)).buffers[4].donor, std::nullopt);
  constexpr Word kLarge = 1 << 20;
  const Tape large = read(written(5, steps, {4}, 0, kLarge));
  EXPECT_EQ(large.buffers[4].donor, std::nullopt);
  EXPECT_EQ(large.peak_bytes, 4 * kLarge);
}

TEST(Tape, RefusesWhatWouldReachOutsideItsTensors) {
  EXPECT_THROW(read(written(3, {{{2}, {}}}, {})), std::invalid_argument);
  EXPECT_THROW(read(written(3, {{{0}, {2}}, {{0}, {2}}}, {})), std::invalid_argument);
  EXPECT_THROW(read(written(3, {{{0}, {0}}}, {})), std::invalid_argument);
  EXPECT_THROW(read(written(3, {{{3}, {2}}}, {})), std::invalid_argument);
  EXPECT_THROW(read(written(3, {}, {2})), std::invalid_argument);
  EXPECT_THROW(read(written(3, {{{0}, {2}}}, {2}, 1)), std::invalid_argument);
  for (std::vector<Word> words = written(3, {{{0}, {2}}}, {2}); !words.empty();) {
    words.pop_back();
    EXPECT_THROW(read(words), std::invalid_argument);
  }
}

TEST(Layout, SpansItsGapsAndIgnoresTheStridesOfSingleElements) {
  const Layout layout{{3, 1, 4}, {10, 99, 2}};
  EXPECT_EQ(layout.span(), 27);
  EXPECT_EQ(layout.count(), 12);
  EXPECT_FALSE(layout.is_contiguous());
  EXPECT_TRUE((Layout{{3, 1, 4}, {4, 99, 1}}).is_contiguous());
  EXPECT_EQ((Layout{{3, 0}, {1, 1}}).span(), 0);
  EXPECT_TRUE(layout.matches(layout.sizes, std::vector<Word>{10, 4, 2}));
  EXPECT_FALSE(layout.matches(layout.sizes, std::vector<Word>{10, 99, 1}));
  EXPECT_FALSE(layout.matches(std::vector<Word>{3, 4}, std::vector<Word>{10, 2}));
}

TEST(Fingerprint, TellsOverlapAndAlignmentButNotAddresses) {
  const std::array<Word, 1> sizes = {8};
  const std::array<Word, 1> strides = {1};
  const auto of = [&](std::uintptr_t first, std::uintptr_t second, Word offset, Word dtype = 0) {
    return fingerprint(
        std::array{Placed{sizes, strides, 0, 0, 4, first, 0}, Placed{sizes, strides, dtype, 0, 4, second, offset}});
  };
  const std::uint64_t apart = of(1024, 2048, 0);
  EXPECT_EQ(of(4096, 64, 4), apart);
  EXPECT_EQ(of(1024, 1024, 8), apart);
  for (const std::uint64_t other : {of(1024, 1024, 4), of(1024, 1024, 0), of(1024, 2048, 1), of(1024, 2048, 0, 1)})
    EXPECT_NE(other, apart);
  EXPECT_NE(of(1024, 1024, 4), of(1024, 1024, 0));
}

}  // namespace
}  // namespace tinsmith::replay
