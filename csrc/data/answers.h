// Finds the answer among the tokens of a prompt and its answer, and marks it as what is trained on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "data/sample.h"

namespace tinsmith::data {

struct Ending {
  std::optional<std::int32_t> token;    // closes an answer that does not end in one of the stops
  std::span<const std::int64_t> stops;  // at which generation ends
};

// How many values the two have in common at their start.
std::size_t shared_length(Tokens first, Tokens second);

// The answer begins where `whole` departs from `prompt`. Throws std::invalid_argument if a token is negative.
std::vector<std::int32_t> mark_completion(Tokens prompt, Tokens whole, const Ending& ending);

// The same in a chat template. What follows the answer's last ending token is dropped: the model has stopped by then.
std::vector<std::int32_t> mark_turn(Tokens prompt, Tokens whole, const Ending& ending);

// If `later` starts with all of `earlier`, it takes on that one's answers, so that one row serves for both.
bool absorb(std::span<std::int32_t> later, Sample earlier);

}  // namespace tinsmith::data
