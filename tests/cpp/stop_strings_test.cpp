#include "cpu/stop_strings.h"

#include <gtest/gtest.h>

#include <random>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace tinsmith::cpu {
namespace {

using Stops = std::vector<std::string>;
using Outcome = std::tuple<std::string, std::size_t, bool>;

Outcome released(const std::string& text, const Stops& stops) {
  const Release release = release_text(text, stops);
  return {text.substr(0, release.bytes), release.characters, release.stopped};
}

TEST(StopStrings, HoldsBackOnlyWhatMayBecomeAStop) {
  EXPECT_EQ(released("one\nUs", {"\nUser:"}), Outcome("one", 3, false));
  EXPECT_EQ(released("\nUsed", {"\nUser:"}), Outcome("\nUsed", 5, false));
  EXPECT_EQ(released("aaa", {"aab"}), Outcome("a", 1, false));
  EXPECT_EQ(released("", {"a"}), Outcome("", 0, false));
}

TEST(StopStrings, TheFirstToBeWholeEndsTheText) {
  EXPECT_EQ(released("xabc", {"abc", "b"}), Outcome("xa", 2, true));
  EXPECT_EQ(released("xabc", {"c", "abc"}), Outcome("x", 1, true));
}

TEST(StopStrings, CountsCharactersAndHoldsBackAPartOfOne) {
  const std::string face = "\xf0\x9f\x99\x82";
  const std::string accent = "\xc3\xa9";
  for (std::size_t bytes = 1; bytes < face.size(); ++bytes) {
    EXPECT_EQ(released(accent + face.substr(0, bytes), {}), Outcome(accent, 1, false));
  }
  EXPECT_EQ(released(accent + face, {}), Outcome(accent + face, 2, false));
  EXPECT_EQ(released(face + accent + "!", {accent}), Outcome(face, 1, true));
}

TEST(StopStrings, ThePiecesDoNotMatter) {
  std::mt19937 random(1);
  const auto word = [&](std::size_t length) {
    std::string letters;
    while (letters.size() < length) letters += static_cast<char>('a' + random() % 3);
    return letters;
  };
  for (int trial = 0; trial < 500; ++trial) {
    const Stops stops{word(1 + random() % 5), word(2 + random() % 4)};
    const std::string text = word(20);
    std::string expected = text;
    for (std::size_t end = text.size(); end > 0; --end) {
      std::size_t longest = 0;
      for (const std::string& stop : stops) {
        if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
      }
      if (longest > 0) expected = text.substr(0, end - longest);
    }

    std::size_t shown = 0;
    bool stopped = false;
    for (std::size_t arrived = 0; arrived < text.size() && !stopped;) {
      arrived += 1 + random() % 4;
      const Release release = release_text(text.substr(shown, arrived - shown), stops);
      shown += release.bytes;
      stopped = release.stopped;
    }
    EXPECT_EQ(stopped ? text.substr(0, shown) : text, expected) << stops[0] << " " << stops[1];
  }
}

TEST(StopStrings, RefusesAnEmptyStop) { EXPECT_THROW(released("a", {"a", ""}), std::invalid_argument); }

}  // namespace
}  // namespace tinsmith::cpu
