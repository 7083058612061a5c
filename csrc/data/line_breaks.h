// The line breaks in each token, by which a row of a text knows its line. Only the tokenizer can count them, and
// asking it about a whole vocabulary takes longer than a small file does, so tokens are learned as they turn up.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "data/sample.h"

namespace tinsmith::data {

class LineBreaks {
 public:
  // Those of `tokens` that have not been learned, each once.
  [[nodiscard]] std::vector<std::int32_t> unknown(Tokens tokens) const;
  // Throws std::invalid_argument if a token is negative.
  void learn(std::int32_t token, std::uint8_t count);
  // Throws std::invalid_argument if a token has not been learned.
  [[nodiscard]] std::vector<std::uint8_t> in_each(Tokens tokens) const;

 private:
  [[nodiscard]] std::optional<std::uint8_t> count_in(std::int32_t token) const;

  std::vector<std::optional<std::uint8_t>> counts_;  // by token
};

}  // namespace tinsmith::data
