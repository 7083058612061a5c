// Checks one JSON value and writes it again strictly. Libraries that stream JSON give neither lines nor limits.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "data/cursor.h"

namespace tinsmith::data {

inline constexpr int kMostNesting = 100;
inline constexpr std::size_t kMostValues = 1'000'000;

struct JsonValue {
  std::string json;
  bool repeats_name = false;  // within one object, so that a parser keeps only the last of its values
};

bool skip_json_comment(Cursor& cursor);
// White space and comments.
void skip_json_blanks(Cursor& cursor);

// Besides JSON it takes what can mean only one thing: comments, a comma after the last item, a tab inside a string,
// NaN and Infinity. Throws InputError.
JsonValue take_json_value(Cursor& cursor);
// A member's name and its colon; returns the name, as JSON.
std::string take_json_name(Cursor& cursor);

}  // namespace tinsmith::data
