// Finds the row that names a table's columns, below whatever title stands above it, and the delimiter that it uses.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "data/table_row.h"

namespace tinsmith::data {

struct Header {
  std::size_t lines_above = 0;
  char delimiter = kNoDelimiter;
};

// A name without what people vary in it: letter case, and the spaces, hyphens and underscores around and between words.
std::string plain_name(std::string_view name);

// `start` is the beginning of the file, and `known` the plain names that a header is likely to hold.
// A `delimiter` of 0 is to be found.
Header find_header(std::string_view start, std::span<const std::string> known, char delimiter);

}  // namespace tinsmith::data
