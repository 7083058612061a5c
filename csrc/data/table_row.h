// One row of a table, as spreadsheets write it and as people type it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "data/cursor.h"

namespace tinsmith::data {

inline constexpr std::size_t kMostCells = 16'384;  // a spreadsheet's columns
inline constexpr char kNoDelimiter = '\n';         // the whole row is one cell

using Cells = std::vector<std::string>;

// Spaces around a cell are dropped, unless they are inside its quotes. Throws InputError.
Cells take_row(Cursor& cursor, char delimiter);

}  // namespace tinsmith::data
