// Tokens, and the marks that say which of them are trained on.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace tinsmith::data {

using Tokens = std::span<const std::int32_t>;

// A token is marked by its sign: one whose prediction carries no loss is stored as its complement.
constexpr std::int32_t untrained(std::int32_t token) { return ~token; }
constexpr bool is_trained(std::int32_t marked) { return marked >= 0; }
constexpr std::int32_t token_of(std::int32_t marked) { return is_trained(marked) ? marked : ~marked; }

// No token: it parts the good sample of a row from the bad one. See judged_rows.h.
inline constexpr std::int32_t kVerdictMark = untrained(std::numeric_limits<std::int32_t>::max());

// From here on a number is no token, but one of the data's pictures. It stands at each place that the picture takes.
inline constexpr std::int32_t kFirstPicture = 1 << 30;
constexpr bool is_picture(std::int32_t marked) { return marked != kVerdictMark && token_of(marked) >= kFirstPicture; }

// Its inputs are all its tokens but the last, and its targets all but the first.
struct Sample {
  Tokens tokens;  // marked

  [[nodiscard]] std::size_t length() const { return tokens.size() - 1; }
  [[nodiscard]] std::size_t targets() const {
    return tokens.empty() ? 0 : static_cast<std::size_t>(std::ranges::count_if(tokens.subspan(1), is_trained));
  }
};

// Cuts the first `count` values off `rest`. Throws std::invalid_argument if it has not so many.
template <typename Value>
std::span<Value> take_first(std::span<Value>& rest, std::int64_t count) {
  if (count < 0 || count > std::ssize(rest)) throw std::invalid_argument("tinsmith token store: a span is too long");
  const auto size = static_cast<std::size_t>(count);
  return std::exchange(rest, rest.subspan(size)).first(size);
}

// Takes one example off `rest`. Its spans, of these lengths, are a prompt and an answer by turns.
inline std::vector<std::int32_t> mark_answers(Tokens& rest, std::span<const std::int64_t> spans, bool trains_all) {
  std::vector<std::int32_t> marked;
  for (std::size_t index = 0; index < spans.size(); ++index) {
    for (const std::int32_t token : take_first(rest, spans[index])) {
      if (token < 0) throw std::invalid_argument("tinsmith token store: a token is negative");
      marked.push_back((trains_all || index % 2 == 1) && !is_picture(token) ? token : untrained(token));
    }
  }
  return marked;
}

}  // namespace tinsmith::data
