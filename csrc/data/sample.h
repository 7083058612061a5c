// Tokens, and the marks that say which of them are trained on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tinsmith::data {

using Tokens = std::span<const std::int32_t>;

// A token is marked by its sign: one whose prediction carries no loss is stored as its complement.
constexpr std::int32_t untrained(std::int32_t token) { return ~token; }
constexpr bool is_trained(std::int32_t marked) { return marked >= 0; }
constexpr std::int32_t token_of(std::int32_t marked) { return is_trained(marked) ? marked : ~marked; }

// Its inputs are all its tokens but the last, and its targets all but the first.
struct Sample {
  Tokens tokens;  // marked

  [[nodiscard]] std::size_t length() const { return tokens.size() - 1; }
};

}  // namespace tinsmith::data
