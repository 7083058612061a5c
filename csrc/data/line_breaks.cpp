#include "data/line_breaks.h"

#include <cstddef>
#include <set>
#include <stdexcept>

namespace tinsmith::data {

std::optional<std::uint8_t> LineBreaks::count_in(std::int32_t token) const {
  const auto index = static_cast<std::size_t>(token);
  return index < counts_.size() ? counts_[index] : std::nullopt;
}

std::vector<std::int32_t> LineBreaks::unknown(Tokens tokens) const {
  std::set<std::int32_t> found;
  for (const std::int32_t token : tokens) {
    if (!count_in(token)) found.insert(token);
  }
  return {found.begin(), found.end()};
}

void LineBreaks::learn(std::int32_t token, std::uint8_t count) {
  if (token < 0) throw std::invalid_argument("tinsmith line breaks: a token is negative");
  const auto index = static_cast<std::size_t>(token);
  if (index >= counts_.size()) counts_.resize(index + 1);
  counts_[index] = count;
}

std::vector<std::uint8_t> LineBreaks::in_each(Tokens tokens) const {
  std::vector<std::uint8_t> counts;
  counts.reserve(tokens.size());
  for (const std::int32_t token : tokens) {
    const std::optional<std::uint8_t> count = count_in(token);
    if (!count) throw std::invalid_argument("tinsmith line breaks: a token has not been learned");
    counts.push_back(*count);
  }
  return counts;
}

}  // namespace tinsmith::data
