#include "cpu/stop_strings.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <stdexcept>
#include <utility>

namespace tinsmith::cpu {
namespace {

constexpr std::size_t kLongestCharacter = 4;

// 1 for a byte that continues a character, and the character's length for one that opens several.
std::size_t leading_ones(char byte) { return std::countl_one(static_cast<unsigned char>(byte)); }

std::size_t whole_characters_end(std::string_view text) {
  for (std::size_t back = 1; back < kLongestCharacter && back <= text.size(); ++back) {
    const std::size_t length = leading_ones(text[text.size() - back]);
    if (length != 1) return length > back ? text.size() - back : text.size();
  }
  return text.size();
}

std::optional<std::size_t> first_stop(std::string_view text, std::span<const std::string> stops) {
  std::optional<std::pair<std::size_t, std::size_t>> first;  // its end, then its start
  for (const std::string& stop : stops) {
    const std::size_t start = text.find(stop);
    if (start == std::string_view::npos) continue;
    const std::pair found(start + stop.size(), start);
    first = std::min(first.value_or(found), found);
  }
  return first ? std::optional(first->second) : std::nullopt;
}

std::size_t possible_stop_start(std::string_view text, std::string_view stop) {
  std::size_t start = text.size() - std::min(text.size(), stop.size() - 1);
  while (!stop.starts_with(text.substr(start))) ++start;
  return start;
}

}  // namespace

Release release_text(std::string_view text, std::span<const std::string> stops) {
  if (std::ranges::find(stops, "") != stops.end()) throw std::invalid_argument("tinsmith: a stop string is empty");
  const std::optional<std::size_t> stop_start = first_stop(text, stops);
  Release release{.bytes = stop_start.value_or(whole_characters_end(text)), .stopped = stop_start.has_value()};
  if (!release.stopped) {
    for (const std::string& stop : stops) release.bytes = std::min(release.bytes, possible_stop_start(text, stop));
  }
  const auto opens_character = [](char byte) { return leading_ones(byte) != 1; };
  release.characters = std::ranges::count_if(text.substr(0, release.bytes), opens_character);
  return release;
}

}  // namespace tinsmith::cpu
