// How much of a growing UTF-8 text may be shown, when it is to end before any of some strings.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace tinsmith::cpu {

struct Release {
  std::size_t bytes = 0;       // from the start of the text
  std::size_t characters = 0;  // in those bytes
  bool stopped = false;        // a stop string follows them; otherwise the rest may still become one
};

// `text` is what has not been shown yet. The stop string that is whole first ends the text, and of those that are whole
// together the longest, so the result does not depend on the pieces in which the text arrives. A character that lacks
// its last bytes is held back. Throws std::invalid_argument on an empty stop string.
Release release_text(std::string_view text, std::span<const std::string> stops);

}  // namespace tinsmith::cpu
