#include "data/answers.h"

#include <algorithm>
#include <stdexcept>

namespace tinsmith::data {

std::size_t shared_length(Tokens first, Tokens second) {
  return static_cast<std::size_t>(std::ranges::mismatch(first, second).in1 - first.begin());
}

std::vector<std::int32_t> mark_completion(Tokens prompt, Tokens whole, const Ending& ending) {
  std::vector marked(whole.begin(), whole.end());
  const bool has_stopped = !whole.empty() && std::ranges::count(ending.stops, whole.back()) > 0;
  if (ending.token && !has_stopped) marked.push_back(*ending.token);
  if (!std::ranges::all_of(marked, is_trained)) throw std::invalid_argument("tinsmith answers: a token is negative");
  std::ranges::transform(whole.first(shared_length(prompt, whole)), marked.begin(), untrained);
  return marked;
}

std::vector<std::int32_t> mark_turn(Tokens prompt, Tokens whole, const Ending& ending) {
  const std::size_t start = shared_length(prompt, whole);
  for (std::size_t end = whole.size(); end > start; --end) {
    if (whole[end - 1] == ending.token) return mark_completion(prompt, whole.first(end), {});
  }
  return mark_completion(prompt, whole, ending);
}

bool absorb(std::span<std::int32_t> later, Sample earlier) {
  const Tokens start = earlier.tokens;
  if (later.size() < start.size() || !std::ranges::equal(later.first(start.size()), start, {}, token_of, token_of)) {
    return false;
  }
  for (std::size_t index = 0; index < start.size(); ++index) {
    if (is_trained(start[index])) later[index] = start[index];
  }
  return true;
}

}  // namespace tinsmith::data
